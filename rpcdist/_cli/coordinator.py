"""`rpcdist coordinator`: the daemon."""

import argparse
import contextlib
import logging
import signal
import socket
from collections.abc import Callable
from functools import partial

from rpcdist._base.config import Access, Address, load_access, parse_address
from rpcdist._base.errors import ConfigError, RendezvousError
from rpcdist._base.rlimit import allow_many_descriptors
from rpcdist._coordinator.protocol.limits import DEFAULT_MAX_JOBS
from rpcdist._runtime.loop_thread import fill_standard_descriptors

_log = logging.getLogger("rpcdist.coordinator")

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
    parser.add_argument(
        "--max-jobs",
        type=int,
        default=DEFAULT_MAX_JOBS,
        metavar="N",
        help="the most jobs at once (default: %(default)s)",
    )
    parser.add_argument("--metrics", metavar="HOST:PORT", help="serve Prometheus metrics there, over HTTP")


def run(args: argparse.Namespace) -> int:
    fill_standard_descriptors()
    bind = parse_address("--bind", args.bind, least_port=0)
    metrics = None if args.metrics is None else parse_address("--metrics", args.metrics, least_port=0)
    if args.max_jobs < 1:
        raise ConfigError(f"--max-jobs must be 1 or more, not {args.max_jobs}.", variables=["--max-jobs"])
    access = load_access()
    allow_many_descriptors()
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
            _serve(bind, access, args.max_jobs, metrics, until=lambda: waiter.recv(1))
        finally:
            signal.set_wakeup_fd(-1)
    return 0


def _serve(bind: Address, access: Access, max_jobs: int, metrics: Address | None, until: Callable[[], object]) -> None:
    # gRPC is slow to import, and the other commands and --help can do without it.
    from rpcdist._base.sockets import resolve
    from rpcdist._coordinator.server.server import CoordinatorServer

    with contextlib.ExitStack() as stack:
        interceptors = []
        if metrics is not None:
            from rpcdist._base.metrics import Exporter
            from rpcdist._coordinator.server.metrics import RequestMeter, job_metrics

            exporter = stack.enter_context(contextlib.closing(Exporter("--metrics", metrics)))
            interceptors.append(RequestMeter(exporter))
        try:
            server = CoordinatorServer(resolve(bind)[0], access, max_jobs=max_jobs, interceptors=interceptors)
        except OSError as error:
            raise RendezvousError(
                f"Cannot listen on {bind}: {error.strerror}. Give --bind an address of this host and a free port."
            ) from None
        stack.callback(server.close)
        print(f"rpcdist coordinator listening on {server.address}", flush=True)
        if metrics is not None:
            exporter.on_scrape(partial(job_metrics, server.jobs))
            stack.callback(exporter.close)  # before the server, which a scrape asks
            print(f"metrics at http://{exporter.address}/metrics", flush=True)
        _log.info("Serving up to %d jobs on %s, %s TLS", max_jobs, server.address, "with" if access.tls else "without")
        until()
        _log.info("Stopping. Of its jobs (%d), those that have started go on without it", len(server.jobs()))
