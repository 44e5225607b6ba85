"""The table of commands, and what they share: parsing, and turning an error into a message and a status."""

import argparse
import importlib.metadata
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn, Protocol

from rpcdist._base.errors import ConfigError, RpcdistError
from rpcdist._cli import coordinator, doctor, run, status, worker


class Command(Protocol):
    """A module that holds one command."""

    def configure(self, parser: argparse.ArgumentParser) -> None:
        """Add the description and the arguments."""

    def run(self, args: argparse.Namespace) -> int:
        """Return the exit status. An RpcdistError is shown without a traceback."""


COMMANDS: dict[str, tuple[Command, str]] = {
    "run": (run, "start the ranks of a job on this host"),
    "worker": (worker, "join a job and serve its calls"),
    "coordinator": (coordinator, "run the daemon that coordinates jobs"),
    "status": (status, "show the members of running jobs, and who waits for whom"),
    "doctor": (doctor, "check the settings, the coordinator and this machine"),
}

_FAILED, _MISUSED = 1, 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def _build_parser() -> argparse.ArgumentParser:
    # Abbreviations would stop working whenever an option is added.
    parser = _Parser(prog="rpcdist", description="Start, coordinate and inspect rpcdist jobs.", allow_abbrev=False)
    parser.add_argument("-V", "--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, (command, summary) in COMMANDS.items():
        command.configure(commands.add_parser(name, help=summary, allow_abbrev=False))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _build_parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # left to argparse, this would point to the wrong help
        _Parser(prog=f"rpcdist {args.command or ''}".strip()).error(f"unrecognized arguments: {' '.join(unknown)}")
    if args.version:
        print(f"rpcdist {importlib.metadata.version('rpcdist')}")
        return 0
    if args.command is None:
        parser.print_help(sys.stderr)
        return _MISUSED
    try:
        status = COMMANDS[args.command][0].run(args)
        sys.stdout.flush()
    except RpcdistError as error:
        print(f"rpcdist {args.command}: {error}", file=sys.stderr)
        return _MISUSED if isinstance(error, ConfigError) else _FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # As in `| head`. Python flushes once more on its way out, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
