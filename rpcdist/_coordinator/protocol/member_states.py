"""The states in which `rpcdist status` and the daemon's metrics show a rank."""

from rpcdist._coordinator.v1 import coordinator_pb2 as pb

MEMBER_STATES = ("missing", "joined", "running", "serving", "leaving", "lost")


def member_states(job: pb.JobStatus) -> dict[int, str]:
    states = dict.fromkeys(range(job.world_size), "missing")
    for state, ranks in (
        ("running" if job.started else "joined", [member.seat.rank for member in job.members]),
        ("serving", job.serving),
        ("leaving", job.leaving),
        ("lost", [loss.rank for loss in job.losses]),
    ):
        states.update(dict.fromkeys(ranks, state))
    return states
