import pytest

from rpcdist._coordinator.state.blame import choose_culprit


@pytest.mark.parametrize(
    ("reports", "probes", "culprit"),
    [
        pytest.param([(1, 2)], {}, 1, id="a lone reporter"),
        pytest.param([(2, 1), (1, 2)], {}, 2, id="the end that reported first"),
        pytest.param([(1, 3), (2, 3)], {}, 3, id="cut off from most"),
        pytest.param([(1, 2)], {(0, 2): False, (3, 2): False, (0, 1): True}, 2, id="reached by no witness"),
        pytest.param([(1, 2)], {(0, 2): False, (3, 2): True}, 1, id="one witness is enough to clear it"),
        pytest.param([(1, 2)], {(1, 2): False}, 1, id="a reporter is no witness"),
        pytest.param([(0, 1), (1, 0)], {(2, 1): True}, 1, id="the favored one wins a tie"),
        pytest.param([(0, 1)], {}, 1, id="and where there is no witness"),
        pytest.param([(0, 1)], {(2, 1): True}, 0, id="but not against a witness"),
        pytest.param([(1, 0), (2, 0)], {}, 0, id="nor against several peers"),
    ],
)
def test_the_evidence_decides(reports, probes, culprit):
    assert choose_culprit(reports, probes, favored=0) == culprit
