import pytest

from rpcdist._cli.main import main
from tests.membership.conftest import cluster, log, port, threads  # noqa: F401
from tests.membership.processes import TOKEN


@pytest.fixture
def command(capsys):
    """Runs a command in this process, and gives its status and all that it printed."""

    def command(*arguments, **variables):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"RPCDIST_TOKEN": TOKEN, **variables}.items():
                patch.setenv(name, value)
            status = main(arguments)
        return status, "".join(capsys.readouterr())

    return command
