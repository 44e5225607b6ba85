import pytest

from tests.benchmarks.torch_examples import EXAMPLES, LIBRARIES, run


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_learns_the_same_on_both_libraries(example):
    pytest.importorskip("sklearn")
    ours, theirs = (run(example, package) for package in LIBRARIES.values())
    assert ours.accuracy > 95
    assert ours.accuracy == pytest.approx(theirs.accuracy, abs=0.5)
    assert ours.loss == pytest.approx(theirs.loss, abs=0.002)
