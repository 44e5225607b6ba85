import importlib

import pytest

from rpcdist.testing import Ranks

pytest.importorskip("torch", reason="requires torch: pip install torch")


@pytest.fixture(scope="package", autouse=True)
def ranks():
    """Three ranks for the whole folder, since importing torch costs each more than a second.

    They start before the first module's check for leaks, which would otherwise take them for that module's.
    """
    with Ranks(3, env={"OMP_NUM_THREADS": 1}) as started:
        started.run(lambda: bool(importlib.import_module("rpcdist.torch.nn")))
        yield started


@pytest.fixture
def on_rank0(ranks):
    return lambda function, *args: ranks.run(function, *args, on=[0])[0]
