import importlib

import pytest

from rpcdist.testing import Ranks

pytest.importorskip("torch", reason="requires torch: pip install torch")


@pytest.fixture(scope="package")
def ranks():
    """Three ranks for the whole folder, since importing torch costs each more than a second."""
    with Ranks(3, env={"OMP_NUM_THREADS": 1}) as started:
        started.run(lambda: bool(importlib.import_module("rpcdist.torch.nn")))
        yield started


@pytest.fixture
def on_rank0(ranks):
    return lambda function, *args: ranks.run(function, *args, on=[0])[0]
