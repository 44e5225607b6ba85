"""Processes that join, connect and leave when a test tells them to."""

import contextlib
import logging
import os
import re
import signal

import rpcdist
from rpcdist.testing import Ranks
from tests.programs import RPCDIST, started

state = {}  # of each process, from one `run` to the next


def pool(n, **env):
    """They have the job's address, but neither RANK nor WORLD_SIZE."""
    unset = dict.fromkeys(("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    return Ranks(n, env=unset | {"RPCDIST_INTERFACE": "lo"} | env, join=False)


def join(**arguments):
    state["agent"] = rpcdist.init_rpc(**{"join_timeout": 30} | arguments)
    return state["agent"].rank, state["agent"].name


def come(ranks, index, **arguments):
    """Have one process join as an elastic worker. Returns its rank and name."""
    return ranks.run(lambda: join(elastic=True, **arguments), on=[index])[0]


def found(ranks, size, **arguments):
    """Start a job that is not elastic on the first processes."""
    pids = ranks.pids
    ranks.run(lambda: join(rank=pids.index(os.getpid()), world_size=size, **arguments), on=range(size))


def kill(ranks, index):
    ranks.run(lambda: os.kill(os.getpid(), signal.SIGKILL), on=[index], dying=[index])


def worker_ranks():
    return [worker.id for worker in rpcdist.workers()]


def keep_warnings():
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: state["warnings"].append(record.getMessage())
    state["warnings"] = []
    logging.getLogger("rpcdist").addHandler(handler)


def warnings():
    return state["warnings"]


@contextlib.contextmanager
def daemon(token, bind="127.0.0.1:0"):
    """Yields its process and its address."""
    with started(*RPCDIST, "coordinator", "--bind", bind, env=os.environ | {"RPCDIST_TOKEN": token}) as process:
        yield process, re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]
