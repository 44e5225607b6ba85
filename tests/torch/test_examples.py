import os
import sys

import pytest

from tests.benchmarks.torch_examples import LIBRARIES, SETTINGS, run
from tests.programs import ROOT, finished

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# The split model's training in one process, without RPC.
UNSPLIT = """
from split_model import *

model = nn.Sequential(Front(), Back())
torch.manual_seed(0)
images, labels, *_ = load()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for _ in range(STEPS):
    rows = torch.randint(len(labels), (BATCH,))
    scores = torch.cat([nn.Sequential.forward(model[1], model[0](piece)) for piece in images[rows].chunk(PIECES)])
    loss = nn.functional.cross_entropy(scores, labels[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
"""


def test_the_parameter_server_learns_the_same_on_both_libraries():
    pytest.importorskip("sklearn")
    ours, theirs = (run("parameter_server.py", package) for package in LIBRARIES.values())
    assert ours.accuracy > 95
    assert ours.accuracy == pytest.approx(theirs.accuracy, abs=0.5)
    assert ours.loss == pytest.approx(theirs.loss, abs=0.002)


def test_the_split_model_learns_as_in_one_process_and_runs_on_both_libraries():
    """torch RPC cannot be the answer here, since on a busy machine its last loss varies from run to run."""
    pytest.importorskip("sklearn")
    ours, theirs = (run("split_model.py", package) for package in LIBRARIES.values())
    unsplit = finished(sys.executable, "-B", "-c", UNSPLIT, cwd=ROOT / "examples" / "torch", env=os.environ | SETTINGS)
    assert ours.loss == pytest.approx(float(unsplit.stdout), abs=0.002)
    assert ours.accuracy > 95 and theirs.accuracy > 95
