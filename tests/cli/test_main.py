import importlib.metadata
import sys

import pytest

from rpcdist._cli.main import COMMANDS, main


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_help_lists_every_command(command):
    status, out, _ = command("--help")
    assert status == 0
    for name, (_, summary) in COMMANDS.items():
        assert f"{name} {summary}" in " ".join(out.split())
    assert command("") == (2, "", out)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_describes_itself(command, name):
    status, out, _ = command(f"{name} --help")
    usage, description, *_ = out.split("\n\n")
    assert status == 0
    assert usage.startswith(f"usage: rpcdist {name}")
    assert description.endswith(".")


def test_the_version_is_the_packages(command):
    assert command("--version") == (0, f"rpcdist {importlib.metadata.version('rpcdist')}\n", "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("launch", "invalid choice: 'launch'"),
        ("run job.py -n 2", "how many ranks, before the script"),
        ("run --nproc-per-node 2 job.py", "unrecognized arguments: --nproc-per-node"),
        ("run -n 0 job.py", "'0' is not a whole number from 1"),
        ("run -n two job.py", "'two' is not a whole number"),
        ("run -n 2 --port 70000 job.py", "from 1 to 65535"),
        ("run -n 2 --keep job.py", "unrecognized arguments: --keep\nSee `rpcdist run --help`"),
        ("run -n 2", "Say what to run"),
        ("run -n 2 -m", "Say what to run"),
        ("run -n 2 job.py", "There is no file 'job.py'"),
        ("run -n 2 python3 job.py", "Leave out 'python3'"),
        ("worker", "environment variable MASTER_ADDR expected, but not set"),
        ("worker --rank first", "invalid int value"),
        ("worker --init-method tcp://127.0.0.1:1 --rank 2 --world-size 2", "ranks run from 0 to 1"),
        ("worker --import no_such_module", "Cannot import 'no_such_module'"),
        ("coordinator --bind 127.0.0.1", "has no port"),
    ],
)
def test_a_mistake_gets_a_short_message_and_status_2(command, line, message):
    status, out, err = command(line)
    assert (status, out) == (2, "")
    assert err.startswith("rpcdist")
    assert message in err
    assert len(err.splitlines()) < 10
