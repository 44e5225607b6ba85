"""The program of one rank: run what the test's process sends, and answer."""

import asyncio
import faulthandler
import inspect
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from typing import Any

import pytest

from rpcdist._api import lifecycle
from rpcdist._launch.processes import start_reaper
from rpcdist.testing import _channel
from rpcdist.testing._rewriting import RewritingFinder

STACKS_SIGNAL = signal.SIGUSR2
_THREAD_SECONDS = 10.0  # for rpcdist's threads to end after a shutdown


def main(directory: str, given_rank: str) -> None:
    under_mpi = given_rank == "mpi"
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]) if under_mpi else int(given_rank)
    with open(os.path.join(directory, f"{rank}.log"), "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
    if under_mpi:
        # mpirun gives each rank a process group of its own, out of reach of the test's reaper.
        with _connect(directory, rank, "parent pipe") as parent_pipe:
            start_reaper(parent_pipe, process_group=None).returncode = 0  # it outlives this process
    with _connect(directory, rank, "control") as control:
        os.register_at_fork(after_in_child=control.close)  # a fork must not hide this process's death
        try:
            sys.meta_path.insert(0, RewritingFinder(pickle.loads(_channel.receive(control))))
            runner = asyncio.Runner()  # one loop for all runs, since a worker may stay bound to it
            while request := _channel.receive(control):
                _channel.send(control, _answer(request, runner))
        except (EOFError, ConnectionError):
            os._exit(1)


def _connect(directory: str, rank: int, purpose: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(os.path.join(directory, "socket"))
    _channel.send(sock, pickle.dumps((rank, os.getpid(), purpose)))
    return sock


def _answer(request: bytearray, runner: asyncio.Runner) -> bytes:
    dying = False
    try:
        dying, call = pickle.loads(request)
        function, args = pickle.loads(call)
        result: Any = function(*args)
        if inspect.iscoroutine(result):
            result = runner.run(result)
        return _channel.dumps(("returned", result))
    except pytest.skip.Exception as skipped:
        return _channel.dumps(("skipped", skipped.msg))
    except BaseException as error:
        if dying and isinstance(error, SystemExit):
            raise
        below = error.__traceback__ and error.__traceback__.tb_next
        return _channel.dumps(("raised", "".join(traceback.format_exception(type(error), error, below))))


def init_rpc(backend: str) -> None:
    lifecycle.init_rpc(backend=backend)


def shutdown() -> None:
    lifecycle.shutdown()
    deadline = time.monotonic() + _THREAD_SECONDS
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("rpcdist")]
    for thread in ours:
        thread.join(max(0, deadline - time.monotonic()))
    if left := [thread.name for thread in ours if thread.is_alive()]:
        faulthandler.dump_traceback()
        raise AssertionError(f"These threads are still running after shutdown: {', '.join(left)}")
