"""`rpcdist worker`: a rank with no program of its own."""

import argparse
import dataclasses
import importlib
import io
import os
import signal
import sys
import threading
from typing import NoReturn

from rpcdist._api import current
from rpcdist._api.lifecycle import join, leave, serve
from rpcdist._base.config import load_config
from rpcdist._base.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Join a job and serve calls, until every worker that has a program of its own has shut down or is lost. "
        "Modules in the current directory can be imported. An option beats the environment."
    )
    parser.epilog = "Example: MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 rpcdist worker --rank 1 --world-size 4"
    parser.add_argument("--name", help="unique in the job (default: worker and its rank, as in worker1)")
    parser.add_argument("--rank", type=int, metavar="N", help="default: RANK, or the launcher's")
    parser.add_argument("--world-size", type=int, metavar="N", help="default: WORLD_SIZE, or the launcher's")
    parser.add_argument(
        "--elastic",
        action="store_true",
        help="join the job also if it already runs; on SIGTERM, finish calls first",
    )
    parser.add_argument("--init-method", metavar="URL", help="env:// (the default), tcp://HOST:PORT or file:///PATH")
    parser.add_argument("--backend", metavar="NAME", help="who carries collectives: native (the default) or mpi")
    parser.add_argument("--rpc-timeout", type=float, metavar="SECONDS", help="for calls made here (default: 60)")
    parser.add_argument("--join-timeout", type=float, metavar="SECONDS", help="for the other workers (default: 300)")
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this before joining, rather than in the first call that needs it; may be repeated",
    )


class Terminated(BaseException):
    """Unwinds the main thread as Ctrl-C does, so that the other workers hear why this one left."""


def _terminate(number: int, frame: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise Terminated("its process was sent SIGTERM")


def _leave(number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=leave, name="rpcdist-lifecycle").start()  # `serve` returns once it has left


def run(args: argparse.Namespace) -> int:
    if os.getcwd() not in sys.path and not sys.flags.safe_path:  # as under `python -m rpcdist`
        sys.path.insert(0, os.getcwd())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # in a log file too, what a call prints shows when it happens
    for name in args.modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise ConfigError(f"Cannot import {name!r}: {type(error).__name__}: {error}") from None
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        config = load_config(
            name=args.name,
            backend=args.backend,
            rank=args.rank,
            world_size=args.world_size,
            init_method=args.init_method,
            rpc_timeout=args.rpc_timeout,
            join_timeout=args.join_timeout,
            elastic=args.elastic,
        )
        current.require_free()
        with join(dataclasses.replace(config, only_serves=True)):
            if config.elastic:
                signal.signal(signal.SIGTERM, _leave)
            serve()
    except Terminated:
        return 128 + signal.SIGTERM
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
