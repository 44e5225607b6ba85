"""`rpcdist status`: who is in which job, and who waits for whom."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from rpcdist._base.config import Access, Address, load_access, load_coordinator_address, parse_address
from rpcdist._base.errors import AuthenticationError, RendezvousError
from rpcdist._cli.tables import table
from rpcdist._coordinator.protocol.errors import Refused, Unavailable, Unreachable
from rpcdist._coordinator.protocol.formatting import name_ranks, printable
from rpcdist._coordinator.protocol.local_discovery import local_coordinators

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_NONE_HERE = (
    "No coordinator of yours runs on this host. Run this on the host of the job's rank 0, or name the "
    "coordinator with --coordinator HOST:PORT."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Show each job's members, who is missing or lost and why, and who waits in which collective for whom. "
        "It needs the job's token and TLS settings."
    )
    parser.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="whom to ask (default: RPCDIST_COORDINATOR, or MASTER_ADDR and MASTER_PORT, or all yours on this host)",
    )
    parser.add_argument("--job", metavar="NAME", help="show only this job")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument(
        "--watch", nargs="?", const=2.0, type=_interval, metavar="SECONDS", help="repeat until Ctrl-C (default: 2)"
    )


def run(args: argparse.Namespace) -> int:
    given = args.coordinator
    address = load_coordinator_address() if given is None else parse_address("--coordinator", given)
    access = load_access()
    while True:
        jobs, answered, errors = _survey(address, access, args.job and printable(args.job))
        if args.job and answered and not jobs:
            errors.append(f"There is no job {args.job!r}. Leave out --job to see those that there are.")
        if errors and not jobs and not args.watch:
            raise RendezvousError("\n".join(errors))
        if args.json:
            print(json.dumps({"jobs": jobs, "errors": errors}), flush=True)
        else:
            blocks = ["\n".join(map(_shown, _describe(job))) for job in jobs] + errors or ["No jobs."]
            if args.watch:
                blocks.insert(0, f"{_CLEAR_SCREEN if sys.stdout.isatty() else ''}{time.strftime('%X')}")
            print("\n\n".join(blocks), flush=True)
        if not args.watch:
            return 0
        time.sleep(args.watch)


def _interval(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 86400:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0, and up to a day")


def _survey(address: Address | None, access: Access, job: str | None) -> tuple[list[Any], bool, list[str]]:
    """The jobs, whether any coordinator answered, and what went wrong."""
    from rpcdist._coordinator.client.status import fetch_jobs  # gRPC is slow to import

    jobs: list[Any] = []
    answered = False
    asked = [address] if address else local_coordinators()
    errors = [] if asked else [_NONE_HERE]
    while asked:
        here = asked.pop(0)
        try:
            jobs += fetch_jobs(here, access, job)
            answered = True
        except Unavailable as error:
            if here is address and isinstance(error, Unreachable):
                asked = [moved for moved in local_coordinators(first_port=here.port) if moved != here]
                if asked:
                    continue
            errors.append(f"No coordinator answers at {here}: {error}.")
        except (Refused, AuthenticationError) as error:
            errors.append(str(error))
    return jobs, answered, errors


def _describe(job: Any) -> Iterator[str]:
    workers = [member for member in job["members"] if member["state"] != "client"]
    live = len(workers) - len(job["lost"])
    yield (
        f"Job {job['name']!r} is {job['state']} with {live} of {max(job['world_size'], len(workers))} workers "
        f"({job['backend']} backend, {'daemon' if job['daemon'] else 'coordinator'} at {job['coordinator']})"
    )
    rows = [[*(m[field] for field in ("rank", "name", "host", "pid", "address")), _state(m)] for m in job["members"]]
    yield from table([["RANK", "NAME", "HOST", "PID", "ADDRESS", "STATE"], *rows])
    if never_came := set(job["missing"]).difference(job["withdrawn"]):
        yield f"  Missing: {name_ranks(never_came)} did not come"
    if job["withdrawn"]:
        yield f"  Missing: {name_ranks(job['withdrawn'])} came and left"
    for refusal in job["refusals"]:
        yield f"  Refused: {refusal}"
    for wait in job["waits"]:
        group = "" if len(wait["group"]) == job["world_size"] else f" of the group of {name_ranks(wait['group'])}"
        whom = f"for {name_ranks(wait['waiting_for'])}" if wait["waiting_for"] else "and all have arrived"
        who = name_ranks(wait["waiting"])
        yield f"  Waiting: {who} in {wait['operation']}{group}, {whom} ({wait['seconds']:.0f} s)"


def _state(member: Any) -> str:
    if member["reason"] is not None:
        return f"lost: {member['reason']}"
    return f"{member['state']}{', but silent: busy, frozen or cut off' if member['silent'] else ''}"


def _shown(line: str) -> str:
    return printable(line, 4000)
