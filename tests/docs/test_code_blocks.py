"""Every block fenced as `python` in the manual is a whole program. Fragments are fenced as `py`."""

import re
import sys
import textwrap

import pytest

from rpcdist.testing import requires
from tests.programs import ROOT, RPCDIST, finished

FENCE = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
NEEDS = {"torch": r"\b(import|from) (rpcdist\.)?torch\b", "bf16": r"\bml_dtypes\b"}


def blocks():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        text = page.read_text()
        for match in FENCE.finditer(text):
            source = textwrap.dedent(match[2])
            marks = [requires(name) for name, sign in NEEDS.items() if re.search(sign, source)]
            if page.name != "README.md":
                marks.append(pytest.mark.slow)
            line = text.count("\n", 0, match.start()) + 1
            yield pytest.param(source, id=f"{page.relative_to(ROOT)}:{line}", marks=marks)


@pytest.mark.parametrize("source", list(blocks()))
def test_the_block_runs(source, tmp_path):
    if re.search(r"^(async )?def test_", source, re.MULTILINE):
        command = (sys.executable, "-m", "pytest", "-p", "rpcdist.testing")
    elif "LocalCluster" in source:
        command = (sys.executable,)
    else:
        command = (*RPCDIST, "run", "-n", 2)
    (tmp_path / "example.py").write_text(source)
    finished(*command, "example.py", cwd=tmp_path)
