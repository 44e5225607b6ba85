"""The port and the variables with which local ranks find each other."""

import os
import socket
import sys
from collections.abc import Mapping

from rpcdist._base.resources import usable_cores

LOOPBACK = "127.0.0.1"

_OTHER_JOB_VARIABLES = (
    "RPCDIST_COORDINATOR",
    "RPCDIST_JOB",
    "RPCDIST_RESTART",
    "RPCDIST_RUN_DIR",
    "RPCDIST_INTERFACE",
    "RPCDIST_ADVERTISE_ADDR",
    "TORCHELASTIC_USE_AGENT_STORE",
)


def hold_port() -> socket.socket:
    """A socket that keeps a free port from other programs. It does not listen, so rank 0 can still bind it."""
    holder = socket.socket()
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # BSD and macOS let a second socket have the port only if its address differs.
        holder.bind((LOOPBACK if sys.platform == "linux" else "", 0))
    except BaseException:
        holder.close()
        raise
    return holder


def inherited(world_size: int) -> dict[str, str]:
    """This process's environment, without what would lead its ranks into another job or off this host."""
    stale = {*_OTHER_JOB_VARIABLES, *placement(0, 0, world_size)}
    environ = {name: value for name, value in os.environ.items() if name not in stale}
    environ["PYTHONUNBUFFERED"] = "1"
    # Otherwise the math libraries of every rank start a thread on every core.
    environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // world_size)))
    return environ


def placement(port: int, rank: int, world_size: int) -> dict[str, str]:
    return {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
    }


def overridden(environ: Mapping[str, str], overrides: Mapping[str, object]) -> dict[str, str]:
    """An override of None unsets the variable."""
    return {name: str(value) for name, value in {**environ, **overrides}.items() if value is not None}
