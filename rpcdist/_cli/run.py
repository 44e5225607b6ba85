"""`rpcdist run`: the ranks of a job on this host."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections import ChainMap
from collections.abc import Callable
from pathlib import Path

from rpcdist._base.config import MAX_WORLD_SIZE, token_for_local_job
from rpcdist._base.config.environment import Setting
from rpcdist._base.errors import ConfigError
from rpcdist._cli.restarts import Restarts
from rpcdist._cli.supervisor import supervise
from rpcdist._launch.environment import hold_port, inherited, placement


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n N [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.description = (
        "Run a Python program N times on this host, with the variables that init_rpc needs. Each line of output is "
        "marked with its rank. The first rank to fail ends the others, and its status is this command's."
    )
    parser.epilog = "Example: rpcdist run -n 4 train.py --epochs 10"
    parser.add_argument("-n", type=_number_up_to(MAX_WORLD_SIZE), help="the number of ranks (required)")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("--port", type=_number_up_to(65535), help="the coordinator's port (default: a free one)")
    parser.add_argument(
        "--keep-going", action="store_true", help="let the others carry on when a rank fails; the status is still its"
    )
    parser.add_argument(
        "--restarts",
        type=_number_up_to(1_000_000, least=0),
        metavar="N",
        help="make the ranks elastic, and start a failed one again while the others go on, at most N times in all",
    )
    parser.add_argument(
        "--grace", default="5", metavar="SECONDS", help="how long ranks get to end before they are killed (default: 5)"
    )
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="all that follows the script is passed to it"
    )


def run(args: argparse.Namespace) -> int:
    if args.n is None:  # argparse would call it missing also where it follows the script
        raise ConfigError("Say how many ranks, before the script, as in `rpcdist run -n 4 script.py`.")
    command = _command(args.program, args.module)
    grace = Setting("--grace", args.grace).seconds()
    environ = inherited(args.n)
    environ |= token_for_local_job(environ)
    with contextlib.ExitStack() as cleanup:
        port = args.port or cleanup.enter_context(hold_port()).getsockname()[1]
        environs = [ChainMap(placement(port, rank, args.n), environ) for rank in range(args.n)]
        restarts = None
        if args.restarts is not None:
            directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rpcdist-run-"))
            restarts = Restarts(args.restarts, Path(directory))
        return supervise(command, environs, args.keep_going, grace, restarts)


def _number_up_to(most: int, least: int = 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return parse


def _command(program: list[str], module: bool) -> list[str]:
    if program[:1] == ["--"]:
        program = program[1:]
    if not program:
        raise ConfigError("Say what to run, as in `rpcdist run -n 4 script.py` or `rpcdist run -n 4 -m module`.")
    if module:
        return [sys.executable, "-m", *program]
    script = program[0]
    if os.path.basename(script).rstrip("0123456789.") == "python":
        raise ConfigError(f"Leave out {script!r}: the ranks run on the Python that runs rpcdist.")
    if not os.path.exists(script):
        raise ConfigError(f"There is no file {script!r}. To run a module, put -m before its name.")
    return [sys.executable, "--", *program]
