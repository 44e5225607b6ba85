import os

import pytest

from rpcdist._cli.main import main
from tests.rendezvous.conftest import cluster, log, port, threads  # noqa: F401
from tests.rendezvous.processes import TOKEN


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command in this process, and gives its status and all that it printed."""

    def command(*arguments, **variables):
        monkeypatch.setattr(os, "environ", {**os.environ, "RPCDIST_TOKEN": TOKEN, **variables})
        try:
            status = main(arguments)
        finally:
            monkeypatch.undo()
        return status, "".join(capsys.readouterr())

    return command
