"""The manual and the code must spell every variable alike."""

import re
from pathlib import Path

from rpcdist._base.config import VARIABLES

ROOT = Path(__file__).parents[2]
NAME = re.compile(r"\b[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+\b")


def names_in(paths):
    return {name: path.name for path in paths for name in NAME.findall(path.read_text())}


def test_every_variable_in_the_manual_is_one_the_code_knows():
    documented = names_in([ROOT / "README.md", *ROOT.glob("docs/*.md")])
    # Constants of MPI, gRPC and the system are spelled like variables, but begin like none that rpcdist reads.
    prefixes = tuple(name.partition("_")[0] + "_" for name in VARIABLES)
    mentioned = names_in([*ROOT.glob("rpcdist/**/*.py"), *ROOT.glob("Makefile")])
    known = VARIABLES | {name for name in mentioned if not name.startswith(("RPCDIST_", "MASTER_", "WORLD_"))}
    assert {name: page for name, page in documented.items() if name.startswith(prefixes) and name not in known} == {}


def test_every_variable_that_is_read_is_in_the_manual():
    words = set(re.findall(r"\w+", (ROOT / "docs/configuration.md").read_text()))
    assert VARIABLES - words == set()


def test_every_listed_variable_is_read():
    readers = ROOT.glob("rpcdist/_base/config/*.py")
    source = re.sub(r"(?s)VARIABLES = frozenset\(.*?\n\)", "", "".join(path.read_text() for path in readers))
    assert {name for name in VARIABLES if f'"{name}"' not in source} == set()
