import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from rpcdist._launch.environment import hold_port
from rpcdist._membership.bootstrap import discovery, join

from .processes import Cluster, Inbox
from .threads import Threads


@pytest.fixture
def port():
    """A port held as launchers hold it: bound, but not listening."""
    with hold_port() as holder:
        yield holder.getsockname()[1]


@pytest.fixture
def cluster(port, tmp_path):
    with (tmp_path / "stderr").open("wb") as stderr, contextlib.closing(Cluster(port, stderr)) as cluster:
        yield cluster
    assert (tmp_path / "stderr").read_text() == ""


@pytest.fixture
def side_by_side(tmp_path):
    """Runs `check(cluster, *case)` for all cases at once, each on a cluster of its own."""

    def run_one(check, case, stderr):
        with hold_port() as holder, contextlib.closing(Cluster(holder.getsockname()[1], stderr)) as cluster:
            try:
                check(cluster, *case)
            except BaseException as error:
                error.add_note(f"in case {case}")
                raise

    def run(check, cases):
        with (tmp_path / "stderr").open("ab") as stderr, ThreadPoolExecutor(len(cases)) as pool:
            list(pool.map(lambda case: run_one(check, case, stderr), cases))
        assert (tmp_path / "stderr").read_text() == ""

    return run


@pytest.fixture
def threads(port, monkeypatch):
    for module in (discovery, join):
        monkeypatch.setattr(module, "torch_may_want_port", lambda: False)  # other tests import torch
    with contextlib.closing(Threads(port)) as threads:
        yield threads


@pytest.fixture
def log(caplog):
    """What rpcdist logs in this process, as events of the level's name and the message."""
    inbox = Inbox()
    handler = logging.Handler()
    handler.emit = lambda record: inbox.put(record.levelname, record.getMessage())
    caplog.set_level(logging.INFO, "rpcdist")
    logging.getLogger("rpcdist").addHandler(handler)
    yield inbox
    logging.getLogger("rpcdist").removeHandler(handler)
