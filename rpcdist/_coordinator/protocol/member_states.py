"""The states in which `rpcdist status` and the daemon's metrics show a rank."""

from rpcdist._coordinator.v1 import coordinator_pb2 as pb

MEMBER_STATES = ("missing", "joined", "running", "serving", "leaving", "lost", "client")


def member_states(job: pb.JobStatus) -> dict[int, str]:
    states: dict[int, str] = {}
    for state, ranks in (
        ("missing", [*job.missing, *job.withdrawn]),
        ("running" if job.started else "joined", [member.seat.rank for member in job.members]),
        ("serving", job.serving),
        ("leaving", job.leaving),
        ("client", [member.seat.rank for member in job.members if member.client]),
        ("lost", [loss.rank for loss in job.losses]),
    ):
        states.update(dict.fromkeys(ranks, state))
    return states
