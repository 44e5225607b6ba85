import json
import re

import pytest

pytest.importorskip("nbclient")

import nbformat

from tests.examples.notebooks import NOTEBOOKS, execute, outputs, text_of

# What each notebook must say, and how many plots it draws.
EXPECTED = {
    "1-calls": (
        0,
        r"\[rank 1\] greeting Ada",
        r"Good evening, Ada, from worker2",
        r"KeyError: 'coffee'\s+Raised on worker2.*\n.*\n.*in price\n +return",
        r"1000 calls in",
        r"\(\{'count': 3\}, \{'count': 1, 'total': 10\}\)",
        r"sum 10,000,000; this kernel has received \d{1,3},\d{3} bytes",
    ),
    "2-parameter-server": (1, r"\[rank 4\] took 500 steps", r"held-out accuracy: 9\d\.\d%"),
    "3-collectives": (
        1,
        r"broadcast: 100%",
        r"(2,147,483,665 bytes, all right',?\s+(\d: ')?){2}2,147,483,665 bytes, all right",
        r"= 2,147,483,667 bytes, all right",
    ),
    "4-losing-a-worker": (0, r"rank 3 heard: .*worker2", r"\{0: 500500, 1: 500500, 3: 500500\}"),
    "5-changing-size": (
        0,
        r"a \(rank 0\) is lost\na \(rank 3\) takes its place",
        r"the same weights on every member: True",
        r"held-out accuracy: 9\d\.\d%",
        r"(exit status 0\s+){3}",
    ),
}


def check(notebook, name):
    plots, *patterns = EXPECTED[name]
    text = text_of(outputs(notebook))
    assert [pattern for pattern in patterns if not re.search(pattern, text)] == [], text
    assert sum("image/png" in output.get("data", {}) for output in outputs(notebook)) == plots
    assert text_of([output for output in outputs(notebook) if output.get("name") == "stderr"]) == ""


def case(path):
    marks = pytest.mark.big(gib=9) if "collectives" in path.stem else pytest.mark.slow
    return pytest.param(path, id=path.stem, marks=marks)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", [case(path) for path in NOTEBOOKS])
def test_the_notebook_runs_in_a_kernel(path):
    check(execute(path), path.stem)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_saved_outputs_are_of_one_whole_run_and_name_no_directory(name):
    notebook = nbformat.read(NOTEBOOKS[0].with_stem(name), as_version=4)
    check(notebook, name)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert (
        re.findall(r"""(?:^|[\s"'~])/[\w.-]+/\S*""", text_of(outputs(notebook)) + json.dumps(notebook.metadata)) == []
    )
