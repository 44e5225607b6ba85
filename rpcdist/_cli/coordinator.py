"""`rpcdist coordinator`: the daemon."""

import argparse
import logging
import signal
import socket
from collections.abc import Callable

from rpcdist._base.config import Access, Address, load_access, parse_address
from rpcdist._base.errors import RendezvousError

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Coordinate any number of jobs, told apart by RPCDIST_JOB, until SIGTERM or Ctrl-C. Workers find it "
        "through RPCDIST_COORDINATOR, and need its token (RPCDIST_TOKEN or RPCDIST_TOKEN_FILE)."
    )
    parser.add_argument(
        "--bind",
        default="127.0.0.1:29500",
        metavar="HOST:PORT",
        help="where to listen; host 0.0.0.0 is every interface, and port 0 a free one (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    bind, access = parse_address("--bind", args.bind, least_port=0), load_access()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rpcdist").setLevel(logging.INFO)

    # A signal may land on any thread, so the main one waits on the socket that Python then writes to.
    waiter, waker = socket.socketpair()
    with waiter, waker:
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno())
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        try:
            _serve(bind, access, until=lambda: waiter.recv(1))
        finally:
            signal.set_wakeup_fd(-1)
    return 0


def _serve(bind: Address, access: Access, until: Callable[[], object]) -> None:
    # gRPC is slow to import, and the other commands and --help can do without it.
    from rpcdist._coordinator.network import resolve
    from rpcdist._coordinator.server import CoordinatorServer

    try:
        server = CoordinatorServer(resolve(bind)[0], access)
    except OSError as error:
        raise RendezvousError(
            f"Cannot listen on {bind}: {error.strerror}. Give --bind an address of this host and a free port."
        ) from None
    try:
        print(f"rpcdist coordinator listening on {server.address}", flush=True)
        until()
    finally:
        server.close()
