"""Workers with the compiled module and without it, in one job."""

import hashlib
import itertools
import os

import numpy as np
import pytest

import rpcdist
from rpcdist._api import current
from rpcdist._speedups import load
from rpcdist.testing import Ranks, requires, run_ranks
from tests.speedups.test_fold import CASES, dtype_of, sample

pytestmark = pytest.mark.slow


def uses_the_module():
    found = current.get()._transport.speedups is not None
    assert bool(rpcdist.capabilities()["speedups"]) is found
    return found


def test_the_workers_of_this_run_are_of_the_kinds_that_it_asked_for(pytestconfig):
    expected = {"auto": [True, True], "off": [False, False], "mixed": [True, False]}[pytestconfig.getoption("speedups")]
    assert run_ranks(2, uses_the_module) == (expected if load() else [False, False])


def digests_of_reductions(settings):
    setting = os.environ["RPCDIST_SPEEDUPS"] = settings[int(os.environ["RANK"])]
    digests = {}
    with rpcdist.init_rpc():
        assert uses_the_module() is (setting == "auto")
        g = rpcdist.world()
        for (name, op), length in itertools.product(CASES, (5, 1001, 70_001)):
            x = sample(np.random.default_rng([g.rank, length]), dtype_of(name), length)
            for work in (g.all_reduce, g.reduce_scatter, g.scan):
                digests[work.__name__, name, op, length] = hashlib.sha256(work(x, op).tobytes()).hexdigest()
    return digests


@requires("speedups", "bf16")
@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("size", [2, 3])
def test_reductions_give_equal_bits_with_the_module_on_off_and_mixed(transport, size):
    with Ranks(size, env={"RPCDIST_TRANSPORT": transport}, join=False) as ranks:
        off = ranks.run(digests_of_reductions, ["off"] * 3)
        for settings in (["auto"] * 3, ["auto", "off", "auto"], ["off", "auto", "auto"]):
            assert ranks.run(digests_of_reductions, settings) == off
