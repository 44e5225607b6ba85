import hashlib
import re
import sys

import numpy as np
import pytest

from tests.programs import ROOT, RPCDIST, finished

EXAMPLES = ROOT / "examples"


def test_hello_prints_what_its_comments_say():
    expected = re.findall(r"print\(.*\)  # (.*)", (EXAMPLES / "hello.py").read_text())
    outcome = finished(sys.executable, EXAMPLES / "hello.py")
    assert expected
    assert (outcome.stdout.splitlines(), outcome.stderr) == (expected, "")


@pytest.mark.parametrize(
    ("script", "options", "deaths"),
    [
        ("digits.py", ["-n", 4], 0),
        pytest.param("elastic_digits.py", ["-n", 3, "--restarts", 3], 3, marks=pytest.mark.slow),
    ],
    ids=["digits", "elastic_digits"],
)
def test_digits_learns_the_weights_that_one_process_would(tmp_path, script, options, deaths):
    pytest.importorskip("sklearn")
    from scipy.special import softmax

    from examples import digits

    outcome = finished(*RPCDIST, "run", *options, EXAMPLES / script, "--save", tmp_path / "weights.npy")

    images, labels, test_images, test_labels = digits.load()
    weights = np.zeros((images.shape[1], 10))
    for _ in range(digits.ROUNDS * digits.STEPS_PER_ROUND):
        errors = softmax(images @ weights, axis=1)
        errors[np.arange(len(labels)), labels] -= 1
        weights -= digits.LEARNING_RATE * images.T @ errors / len(labels)
    np.testing.assert_allclose(np.load(tmp_path / "weights.npy"), weights, rtol=0, atol=1e-10)

    accuracy = np.mean((test_images @ weights).argmax(axis=1) == test_labels)
    assert accuracy > 0.9
    assert f"held-out accuracy: {accuracy:.1%}" in outcome.stdout
    assert not {image.tobytes() for image in images} & {image.tobytes() for image in test_images}
    assert [line.split(". ")[0] for line in outcome.stderr.splitlines()] == [
        f"rpcdist run: rank {rank} was killed by SIGKILL" for rank in range(deaths)
    ]
    digests = re.findall(r"weights (\w+)", outcome.stdout)
    assert digests == [hashlib.sha256(np.load(tmp_path / "weights.npy")).hexdigest()[:12]] * deaths


@pytest.mark.parametrize("size", [pytest.param(0, marks=pytest.mark.slow), 3_000_017])
def test_broadcast_file_gives_every_rank_the_checksum(tmp_path, size):
    content = np.random.default_rng(0).bytes(size)
    (tmp_path / "file").write_bytes(content)
    outcome = finished(*RPCDIST, "run", "-n", 2, EXAMPLES / "broadcast_file.py", tmp_path / "file")
    assert re.findall(r"sha256 on rank \d: (\w+)", outcome.stdout) == [hashlib.sha256(content).hexdigest()] * 2


def test_broadcast_file_names_a_file_that_is_missing(tmp_path):
    outcome = finished(*RPCDIST, "run", "-n", 2, EXAMPLES / "broadcast_file.py", tmp_path / "absent", status=1)
    assert "absent: No such file or directory" in outcome.stderr
    assert "Traceback" not in outcome.stderr
