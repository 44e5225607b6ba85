"""A test that uses the fixture `on_rank_0` runs on rank 0 of three workers, which its module shares.

Afterwards no worker may have a call or a reference left, or have logged what the test did not expect.
"""

from functools import partial

import pytest

from rpcdist.testing import Ranks
from tests.rpc import kit


@pytest.fixture(scope="module")
def job(request):
    with Ranks(3, env=getattr(request.module, "ENV", {})) as ranks:
        ranks.run(kit.collect_log)
        yield ranks


@pytest.fixture
def on_rank_0(job):
    job.run(kit.reset)
    return job


def _check_clean():
    kit.await_no_leftovers()
    assert not kit.logged


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    ranks = pyfuncitem.funcargs.get("on_rank_0")
    if ranks is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    ranks.run(partial(getattr(pyfuncitem.module, pyfuncitem.originalname), **arguments), on=[0])
    ranks.run(_check_clean)
    return True
