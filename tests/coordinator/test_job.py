import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rpcdist._coordinator.protocol.errors import Refused, Unavailable
from rpcdist._coordinator.protocol.formatting import name_ranks, printable
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

from .requests import joiner

SIZE = 3
ranks = st.integers(0, SIZE - 1)
QUICK = settings(max_examples=60, stateful_step_count=40, deadline=None, derandomize=True, database=None)


def running(embedded=True):
    job = Job("job", joiner(0, SIZE), embedded=embedded)
    for rank in range(1, SIZE):
        job.admit(joiner(rank, SIZE))
    return job


def lost(job):
    return [loss.rank for loss in job.losses]


class Forming(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.job = Job("job", joiner(0, SIZE, "a"), embedded=True)
        self.names = {0: "a"}

    @rule(rank=ranks, name=st.sampled_from("abcd"), size=st.sampled_from([SIZE, SIZE, SIZE + 1]))
    def apply(self, rank, name, size):
        if size == SIZE and rank not in self.names and name not in self.names.values():
            self.job.admit(joiner(rank, size, name))
            self.names[rank] = name
        else:
            with pytest.raises(Refused):
                self.job.admit(joiner(rank, size, name))

    @precondition(lambda self: len(self.names) < SIZE)
    @rule(rank=st.integers(1, SIZE - 1))
    def disconnect(self, rank):
        self.job.remove(rank, "gone")
        self.names.pop(rank, None)

    @invariant()
    def starts_exactly_when_full(self):
        state = self.job.state()
        assert sorted([*state.missing, *state.withdrawn, *self.names]) == list(range(SIZE))
        assert (self.job.roster is not None) == (len(self.names) == SIZE)
        if self.job.roster is not None:
            assert dict(enumerate(member.name for member in self.job.roster.members)) == self.names
        assert not self.job.losses


class Ending(RuleBasedStateMachine):
    """Workers in shutdown call each other from handlers, and die, while they report."""

    @initialize(embedded=st.booleans(), calls=st.lists(st.tuples(ranks, ranks), max_size=2))
    def start(self, embedded, calls):
        self.job = running(embedded)
        self.pending = calls  # caller and callee
        self.started = [sum(caller == rank for caller, _ in calls) for rank in range(SIZE)]
        self.seen = []

    @precondition(lambda self: self.pending)
    @rule(data=st.data(), nested=st.none() | ranks)
    def run_a_handler(self, data, nested):
        call = data.draw(st.sampled_from(self.pending))
        if nested is None:
            self.pending.remove(call)
        elif self.job.is_live(nested):
            self.pending.append((call[1], nested))
            self.started[call[1]] += 1

    @rule(order=st.lists(ranks, min_size=1, max_size=2 * SIZE))
    def report_round(self, order):
        for rank in order:
            if rank not in self.job.termination.reports and all(caller != rank for caller, _ in self.pending):
                busy = any(callee == rank for _, callee in self.pending)
                self.job.report_round(rank, self.job.termination.number, self.started[rank], busy)

    @rule(reporter=ranks, suspect=ranks)
    def break_a_channel(self, reporter, suspect):
        self.job.adopt_loss(reporter, suspect, "the channel broke")
        if reporter != suspect and not self.job.over:
            assert not (self.job.is_live(reporter) and self.job.is_live(suspect))
        self.pending = [call for call in self.pending if all(map(self.job.is_live, call))]

    @invariant()
    def losses_only_grow_and_spare_the_host(self):
        now = lost(self.job)
        assert now[: len(self.seen)] == self.seen
        assert len(set(now)) == len(now) < SIZE
        assert self.job.embedder not in now
        self.seen = now

    @invariant()
    def never_finishes_with_a_call_pending(self):
        assert not (self.job.finished and self.pending)

    def teardown(self):
        if hasattr(self, "job"):
            self.pending = []
            for _ in range(3):
                self.report_round(range(SIZE))
            assert self.job.finished


TestForming = Forming.TestCase
TestEnding = Ending.TestCase
TestForming.settings = TestEnding.settings = QUICK


def test_round_results():
    job = running()

    def round_of(calls, busy=()):
        for rank in range(SIZE):
            job.report_round(rank, job.termination.number, calls, rank in busy)
        return job.termination.verdict

    assert round_of(0) == round_of(1) == pb.VERDICT_AGAIN
    assert round_of(1, busy=[2]) == pb.VERDICT_ORPHANS
    job.remove(2, "killed")
    assert round_of(1) == pb.VERDICT_AGAIN
    assert round_of(1) == pb.VERDICT_DONE
    job.remove(1, "hung up after the end")
    assert lost(job) == [2]


def test_a_repeated_report_does_not_count_in_the_next_round():
    job = running()
    for rank in [*range(SIZE), *range(SIZE)]:
        job.report_round(rank, 0, 0, False)
    assert (job.termination.number, job.state().awaited) == (1, [0, 1, 2])


def test_the_rank_of_a_lost_member_waits_for_the_next_run():
    job = running()
    job.remove(1, "killed")
    with pytest.raises(Unavailable):
        job.admit(joiner(1, SIZE))


def test_nobody_is_lost_after_the_host():
    job = running()
    job.remove(0, "it left")
    job.remove(1, "it moved to the successor")
    assert lost(job) == [0]


def test_a_member_that_gave_up_on_the_host_takes_nobody_with_it():
    job = running()
    losses = [pb.Loss(rank=2, reason="cut off"), pb.Loss(rank=0, reason="cut off")]
    job.resume(pb.ResumeRequest(seat=pb.Seat(rank=1), losses=losses))
    assert lost(job) == [1]


@pytest.mark.parametrize("request_", [joiner(1, SIZE, "a\x1b[2J"), joiner(1, SIZE, ""), joiner(SIZE, SIZE)])
def test_malformed_joiners_are_refused(request_):
    with pytest.raises(Refused) as caught:
        Job("job", joiner(0, SIZE), embedded=True).admit(request_)
    assert str(caught.value).isprintable()


def test_wording():
    assert (name_ranks([3]), name_ranks([9, 1, 2, 5, 6, 7])) == ("rank 3", "ranks 1, 2, 5-7, 9")
    assert printable("é\n\x1b\udc80") == r"é\n\x1b\udc80"
    assert len(printable("\n" * 5000)) == 1000
