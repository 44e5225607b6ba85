"""Asks a coordinator about its jobs, without being a member, and returns plain data."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from rpcdist._base.config import Access, Address
from rpcdist._base.sockets import from_here, resolve
from rpcdist._coordinator.client.client import CoordinatorClient
from rpcdist._coordinator.client.port_probe import probe
from rpcdist._coordinator.protocol.errors import Unreachable
from rpcdist._coordinator.protocol.member_states import member_states
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

_PROBE_SECONDS = 3.0
_ANSWER_SECONDS = 10.0
_STATUS_SECONDS = 240.0  # with a silent member, two straggler queries of the largest job take minutes


@contextlib.contextmanager
def visit(address: Address, access: Access) -> Iterator[CoordinatorClient]:
    """Yield an authenticated client. It raises what the client's methods do."""
    try:
        literals = [from_here(literal) for literal in resolve(address)]
    except OSError as error:
        raise Unreachable(f"its name does not resolve ({error.strerror})") from None
    for literal in literals:
        try:
            name = probe(literal, access.tls, _PROBE_SECONDS, threading.Event())
            break
        except Unreachable as error:
            if error.held or literal is literals[-1]:
                raise
    with contextlib.closing(CoordinatorClient(literal, access, name)) as client:
        client.hello(timeout=_ANSWER_SECONDS)
        client.authenticate("status", access.token, _ANSWER_SECONDS)
        yield client


def fetch_jobs(address: Address, access: Access, job: str | None) -> list[dict[str, Any]]:
    with visit(address, access) as client:
        place = {"coordinator": str(address), "daemon": not client.embedded}
        return [
            {"name": found.name, **place, **_describe(found)} for found in client.status(job or "", _STATUS_SECONDS)
        ]


def _describe(job: pb.JobStatus) -> dict[str, Any]:
    states, reasons, silent = member_states(job), {loss.rank: loss.reason for loss in job.losses}, set(job.silent)
    return {
        "state": "running" if job.started else "forming",
        "world_size": job.world_size,
        "backend": job.backend,
        "members": [
            {
                "rank": member.seat.rank,
                "name": member.name,
                "host": member.hostname,
                "pid": member.pid,
                "address": str(Address(member.endpoint.host, member.endpoint.port)),
                "state": states[member.seat.rank],
                "reason": reasons.get(member.seat.rank),
                "silent": member.seat.rank in silent,
            }
            for member in job.members
        ],
        "missing": sorted([*job.missing, *job.withdrawn]),
        "withdrawn": list(job.withdrawn),
        "lost": sorted(reasons),
        "refusals": list(job.refusals),
        "waits": [
            {
                "operation": wait.operation,
                "group": list(wait.group),
                "waiting": list(wait.waiting),
                "waiting_for": list(wait.absent),
                "seconds": round(wait.seconds, 1),
            }
            for wait in job.waits
        ],
        "store": {"keys": job.store_keys, "bytes": job.store_bytes},
    }
