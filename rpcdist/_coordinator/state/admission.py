"""Why a worker or a client may not join a job. No socket or clock is touched here."""

from rpcdist._base.config import HOW_TO_JOIN, MAX_WORLD_SIZE, name_problem
from rpcdist._coordinator.protocol.errors import Refused
from rpcdist._coordinator.protocol.formatting import name_process, printable
from rpcdist._coordinator.v1 import coordinator_pb2 as pb


def is_flexible(member: pb.Member) -> bool:
    """Return whether it may come at any time, and take whatever rank is free."""
    return member.elastic or member.client


def check(request: pb.JoinRequest) -> None:
    """Raise Refused for a request that no job could admit."""
    member = request.member
    texts = {"host name": member.hostname, "address": member.endpoint.host, "backend": request.backend}
    if member.name or not is_flexible(member):
        texts = {"worker name": member.name} | texts
    for what, text in texts.items():
        if problem := name_problem(text):
            raise Refused(f"The {what} '{printable(text, 80)}' {problem}: choose a short, printable one.")
    ranks = MAX_WORLD_SIZE if is_flexible(member) else request.world_size
    if member.seat.rank >= ranks or request.world_size > MAX_WORLD_SIZE:
        raise Refused(f"There is no rank {member.seat.rank} in a job of WORLD_SIZE {request.world_size}.")
    if not member.seat.worker_id or not member.chunk_bytes:
        raise Refused(f"{name_process(member)} gave no worker id or no chunk size.")


def conflict(request: pb.JoinRequest, job: pb.JoinRequest, has_started: bool) -> str | None:
    """Return why the request does not fit a job whose settings are those of the request `job`."""
    member, first = request.member, name_process(job.member)
    is_newcomer = member.client or (has_started and member.elastic)  # a client waits for the start
    if problem := version_conflict(member, job.member):
        return problem
    if is_flexible(member) and job.backend != "native":
        return f"it has backend {job.backend!r}, whose jobs cannot change size. Start it with the native backend."
    if request.world_size not in (0, job.world_size) and not is_newcomer:
        advice = f"{HOW_TO_JOIN}." if has_started else "Give every worker the same WORLD_SIZE."
        return f"it has WORLD_SIZE {request.world_size}, but {first} has {job.world_size}. {advice}"
    if request.backend != job.backend:
        return (
            f"it has backend {request.backend!r}, but {first} has {job.backend!r}. Give every worker the same backend."
        )
    if request.quorum != job.quorum and not (is_newcomer and (job.quorum or member.client)):
        settings = ("off", "majority")
        return (
            f"it has RPCDIST_QUORUM={settings[request.quorum]}, but {first} has {settings[job.quorum]}. "
            "Give every worker the same."
        )
    return None


def version_conflict(member: pb.Member, other: pb.Member) -> str | None:
    """Return why `member` cannot be in a job with `other`, if their worker protocols differ."""
    mine, theirs = member.worker_protocol_version or 1, other.worker_protocol_version or 1
    if mine == theirs:
        return None
    return (
        f"it speaks worker protocol version {mine}, but {name_process(other)} speaks version {theirs}. "
        "Install the same release of rpcdist for every worker."
    )
