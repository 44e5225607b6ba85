"""What a reduction says about arguments that probably do not mean what their user thinks."""

import warnings

import numpy as np
import pytest

import rpcdist
from rpcdist.testing import requires


@pytest.mark.ranks(1)
def test_an_array_subclass_is_warned_of_once(tmp_path):
    class Metres(np.ndarray):
        pass

    g, x = rpcdist.world(), np.ones(3).view(Metres)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        g.all_reduce(np.memmap(tmp_path / "file", mode="w+", shape=3))
        g.all_reduce(np.ones(3), out=x)
        assert not caught
        assert g.all_reduce(x, out=x) is x
        assert type(g.all_reduce(x)) is np.ndarray
    assert ["Metres as a plain array" in str(warning.message) for warning in caught] == [True]


@requires("torch")
@pytest.mark.slow
@pytest.mark.ranks(2)
def test_an_op_of_torch_is_told_its_name_here():
    from torch.distributed import ReduceOp

    for op, ours in ((ReduceOp.SUM, "sum"), (ReduceOp.AVG, "mean"), (ReduceOp.BXOR, "xor")):
        with pytest.raises(rpcdist.CollectiveMismatchError, match=f"pass op='{ours}' instead"):
            rpcdist.world().all_reduce(np.ones(2), op)
