"""A job's own communicator. Importing this module does not import mpi4py, which initializes MPI."""

import atexit
import itertools
import os
import threading
import time
from typing import Any

from rpcdist._base.capabilities import mpi_advice
from rpcdist._base.errors import BackendUnavailableError, ConfigError, RendezvousError, RpcdistError

# MPI may yet read or write the buffers of these requests, so they live as long as the process.
_abandoned: list[Any] = []
_to_finalize: list[Any] = []  # the MPI module, if rpcdist initialized it
os.register_at_fork(after_in_child=_to_finalize.clear)


class MpiWorld:
    """A copy of COMM_WORLD, so that the program's own MPI messages never meet ours. Any thread may touch it."""

    def __init__(self, rank: int, world_size: int, join_timeout: float, cancelled: threading.Event) -> None:
        self.mpi = mpi = _initialized_mpi()
        if (mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size) != (rank, world_size):
            raise ConfigError(
                f"This worker is rank {rank} of {world_size}, but MPI counts it as {mpi.COMM_WORLD.rank} of "
                f"{mpi.COMM_WORLD.size}. With backend='mpi', leave RANK and WORLD_SIZE unset, and use the mpirun "
                "of the library that mpi4py loads.",
                variables=["RANK", "WORLD_SIZE"],
            )
        self._tags = itertools.count(1)
        self._last_tag: int = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self._is_clean = True
        self.comm, request = mpi.COMM_WORLD.Idup()
        deadline = time.monotonic() + join_timeout
        while not request.Test():
            if cancelled.wait(0.001) or time.monotonic() > deadline:
                self.abandon([request])
                raise RendezvousError(
                    f"Rank {rank} stopped waiting for the other MPI ranks. Every rank that mpirun started must call "
                    "init_rpc(backend='mpi')."
                )

    def new_tag(self) -> int:
        tag = next(self._tags)
        if tag > self._last_tag:
            raise RpcdistError(f"This MPI library has tags for {self._last_tag} groups in a job, and all are used.")
        return tag

    def abandon(self, requests: list[Any]) -> None:
        """Give up on an exchange, some of whose messages may never be received."""
        self._is_clean = False
        _abandoned.extend(request for request in requests if request)

    def close(self) -> None:
        # A later communicator could take over the freed one's context, and with it the stale messages.
        if self._is_clean and not self.mpi.Is_finalized():
            self.comm.Free()


def rank_and_size() -> tuple[int, int]:
    """Initialize MPI, and return this process's place in COMM_WORLD."""
    world = _initialized_mpi().COMM_WORLD
    return world.rank, world.size


@atexit.register  # at import, so that it runs after the worker has left its job
def _finalize() -> None:
    for mpi in _to_finalize:
        if not mpi.Is_finalized():
            mpi.Finalize()


def _initialized_mpi() -> Any:
    try:
        import mpi4py
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        problem = mpi_advice(f"{type(error).__name__}: {error}")
        raise BackendUnavailableError(f"backend='mpi' cannot run: {problem}", backend="mpi") from error
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
        if mpi4py.rc.finalize is None:  # by default, mpi4py finalizes only what it initialized
            _to_finalize.append(MPI)
    if MPI.Is_finalized():
        raise BackendUnavailableError("backend='mpi' cannot run after MPI.Finalize().", backend="mpi")
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise BackendUnavailableError(
            "backend='mpi' needs MPI_THREAD_MULTIPLE, since collectives run on several threads. Leave "
            "mpi4py.rc.thread_level at 'multiple', and use an MPI library that is built with it.",
            backend="mpi",
        )
    return MPI
