"""A job without sockets: the coordinator's real `Job`, and the real `View` and `Outbox` of each worker.

Every step that a thread or the network could take is an action, and a seeded scheduler picks among them. The workers
run the loop of `regroup` and `agree`. Only their barriers are a model: one may end well once all have entered it, and
may fail once the group is broken.
"""

import itertools
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

from rpcdist._base.config import Address
from rpcdist._coordinator.protocol.errors import Unavailable
from rpcdist._coordinator.state.job import Cursor, Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.events import EventQueue
from rpcdist._membership.outbox import Outbox
from rpcdist._membership.view import View
from rpcdist._membership.votes import NO, PREPARED, YES, Votes
from tests.coordinator.requests import joiner


class Coordinator:
    def __init__(self, job, host):
        self.job, self.host = job, host
        self.client = SimpleNamespace(instance=b"%d" % host.pid, address=Address("127.0.0.1", 1))

    def take(self, request):
        rank = request.seat.rank
        match request:
            case pb.AcknowledgeRequest():
                self.job.acknowledge(rank, request.change)
            case pb.VoteRequest():
                self.job.vote(request)
            case pb.RegroupRequest():
                self.job.regroup(request)


class Process:
    def __init__(self, world, request, side):
        self.world, self.request, self.side = world, request, side
        self.pid = request.member.pid = next(world.pids)
        self.seat, self.is_dead = request.member.seat, False
        self.view = self.outbox = self.program = self.group = None
        self.coordinator = self.hosted = None  # the one that it has a stream from, and the one that it embeds
        self.cursor, self.inbox, self.last_sent = Cursor(), deque(), None
        self.votes = defaultdict(Votes)
        self.streak = 0  # of answers that were True
        self.refusal = None
        self.speed = world.rng.choice([1, 1, 0.1])

    @property
    def runs(self):
        return not self.is_dead and not (self.view and self.view.ended)

    def reaches(self, other):
        return other.runs and other.side == self.side

    def follow(self, coordinator):
        self.coordinator, self.cursor, self.last_sent = coordinator, Cursor(), None
        self.inbox.clear()

    def actions(self):
        if not self.runs:
            return []
        actions = [self.hear] * bool(self.inbox) + [partial(next, self.program, None)] * bool(self.program)
        if self.coordinator and self.reaches(self.coordinator.host):
            return [*actions, self.be_sent_update, self.send_request]
        return [*actions, self.fail_over if self.view else self.apply]

    def be_sent_update(self):
        job, rank = self.coordinator.job, self.coordinator.job.rank_of(self.seat)
        starts = self.view is None and not self.inbox
        if starts and (rank is None or not job.is_admitted(rank)):
            if rank is None or job.over or (rank in job.members and not job.is_live(rank)):  # its stream ends
                self.follow(None)
            return
        update, self.cursor = job.update(self.cursor, starts), job.cursor()
        if update != self.last_sent:
            self.inbox.append(update)
        self.last_sent = update

    def hear(self):
        update, coordinator = self.inbox.popleft(), self.coordinator
        self.world.hearing = self, update
        if self.view:
            self.view.hear(coordinator.client, update, coordinator.job.embedder)
            return
        self.seat = pb.Seat(rank=coordinator.job.rank_of(self.seat), worker_id=self.seat.worker_id)
        self.view = View(self.seat, coordinator.client, update, EventQueue())
        self.view.ballots.votes_in = self.votes.get
        self.outbox, self.program = Outbox(self.view), self.train()

    def send_request(self):
        if self.view and (request := self.outbox._next()) is not None:
            self.coordinator.take(request)
            self.outbox._sent.append(request)

    def apply(self):
        self.follow(None)
        for other in self.world.processes:
            if other.hosted and self.reaches(other):
                try:
                    other.hosted.job.admit(self.request)
                except Unavailable:
                    continue
                self.follow(other.hosted)

    def fail_over(self):
        view = self.view
        if self.coordinator:
            view.client = None
            view.give_up_on(self.coordinator.job.embedder, "its stream broke")
            self.follow(None)
        if (rank := view.candidate()) is None:
            return
        candidate = self.world.processes[view.members[rank].pid]
        if candidate is self:
            self.hosted = Coordinator(Job.inherited("job", "native", view.inheritance(), rank), self)
        stays = self.world.quorum and not candidate.hosted and self.world.rng.random() < 0.02  # with the old one
        if not self.reaches(candidate) or not candidate.view or stays:
            view.give_up_on(rank, "it did not take over")
        elif candidate.hosted:
            candidate.hosted.job.resume(view.resume_request())
            self.follow(candidate.hosted)

    def train(self):
        world, regrouping = self.world, self.view.regrouping
        while True:
            if not self.group or "g" in regrouping.wanted or not (yield from self.barrier("regroup")):
                if self.group:
                    world.broken.add(self.group.id)
                    self.votes[self.group.id].is_over = True
                made = []
                if refusal := regrouping.ask("g", 1, lambda group, made=made: not made.append(group)):
                    made.append(refusal)
                while not made:
                    yield
                if isinstance(made[0], str):
                    self.refusal = made[0]
                    return
                self.group, self.steps, self.streak = made[0], itertools.count(), 0
                world.groups[self.group.epoch].append((self, self.group[2:4]))
            yield
            if not world.is_calm and world.rng.random() < 0.3:  # as after a timeout
                world.broken.add(self.group.id)
            answer = yield from self.agree(world.is_calm or world.rng.random() < 0.9)
            self.streak = self.streak + 1 if answer else 0

    def agree(self, flag):
        world, votes = self.world, self.votes[self.group.id]
        key, ballot, answers = (self.group.id, votes.begun), NO, []

        def take(answer):
            assert world.answers.setdefault(key, answer) == answer, "two members got different answers"
            assert not answer or world.yes_votes[key] == set(self.group.ranks), "True, without a yes from each"
            answers.append(answer)

        votes.ballots[key[1]], votes.begun = None, votes.begun + 1
        if flag:
            world.yes_votes[key].add(self.seat.rank)
            ballot = PREPARED if (yield from self.barrier("agree")) else YES
        if ballot == PREPARED and (yield from self.barrier("agree")):
            del votes.ballots[key[1]]
            take(True)
        else:
            world.broken.add(self.group.id)
            votes.ballots[key[1]] = ballot
            self.view.ballots.wait(key, self.group.ranks, take)
        while not answers:
            yield
        return answers[0]

    def barrier(self, name):
        world, group = self.world, self.group
        arrived = world.barriers[group.id, next(self.steps)]
        if group.id not in world.broken or world.rng.random() < 0.5:  # the news that it is broken may come late
            arrived[self.seat.rank] = name
        while True:
            yield
            is_whole = list(arrived.values()) == [name] * len(group.ranks)
            members = (world.processes[self.view.members[rank].pid] for rank in group.ranks)
            may_fail = group.id in world.broken or not all(map(self.reaches, members)) or len({*arrived.values()}) > 1
            if is_whole and not (may_fail and world.rng.random() < 0.5):
                return True
            if may_fail:
                return False


class World:
    def __init__(self, rng, size, quorum):
        self.rng, self.quorum, self.is_calm = rng, quorum, False
        self.hearing = None  # the process that has just read an update, and that update
        self.pids, self.processes = itertools.count(), []
        self.broken, self.barriers = set(), defaultdict(dict)
        self.groups, self.answers, self.yes_votes = defaultdict(list), {}, defaultdict(set)
        first = self.add(joiner(0, size))
        first.hosted = Coordinator(Job("job", first.request, embedded=True), first)
        first.follow(first.hosted)
        for rank in range(1, size):
            self.add(joiner(rank, size)).apply()
        for process in self.processes:
            process.be_sent_update()
            process.hear()

    def add(self, request, side=0):
        request.quorum = self.quorum
        self.processes.append(Process(self, request, side))
        return self.processes[-1]

    def running(self):
        return [process for process in self.processes if process.runs]

    def join(self, wish):
        request = joiner(wish, 0, "")
        request.member.elastic, request.any_rank = True, wish % 2 == 0
        self.add(request, self.rng.choice(self.processes).side)

    def kill(self, process):
        process.is_dead = True

    def leave(self, process):
        coordinator = process.coordinator
        if coordinator and process.view and process.reaches(coordinator.host):
            coordinator.job.remove(process.seat.rank, "it left", is_certain=True)
            for other in self.running() if process.hosted else ():
                if other.coordinator is coordinator and other.reaches(process):
                    other.be_sent_update()
        process.is_dead = True

    def cut_off(self, process):
        if self.quorum:
            process.side = 1 - process.side
        else:
            self.kill(process)

    def partition(self):
        for process in self.processes:
            process.side = self.rng.randrange(2)

    def run_until_one_hears(self, news):
        """Return the first process to read such news, if one soon does. Faults do most harm at that moment."""
        epoch = max(self.groups, default=0)
        is_news = {
            "applicant": lambda update: update.applicants,
            "newcomer": lambda update: update.newcomers,
            "doom": lambda update: update.doomed,
            "loss": lambda update: update.losses,
            "answer": lambda update: any(poll.stage > pb.POLL_STAGE_VOTING for poll in update.polls),
            "group": lambda update: any(group.epoch > epoch for group in update.groups),
        }[news]
        for _ in range(1500):
            self.hearing = None
            self.run(1)
            if self.hearing and is_news(self.hearing[1]) and not self.hearing[0].hosted:
                return self.hearing[0]
        return None

    def notice(self, host):
        """Its coordinator finds that a stream has ended."""
        job = host.hosted.job
        for process in self.rng.sample(self.processes, len(self.processes)):
            rank = job.rank_of(process.seat)
            has_ended = not host.reaches(process) or (process.view and process.view.is_gone(job.embedder))
            if rank is not None and has_ended and (job.is_live(rank) or rank not in job.members):
                job.remove(rank, "its stream ended")
                return

    def run(self, steps):
        for _ in range(steps):
            if not (running := self.running()):
                return
            (process,) = self.rng.choices(running, [1 if self.is_calm else each.speed for each in running])
            self.rng.choice(process.actions() + [partial(self.notice, process)] * bool(process.hosted))()

    def members(self):
        return [process for process in self.running() if process.view]

    def settle(self):
        """Run without faults until the survivors work together again, and return them."""
        self.is_calm = True
        for process in self.processes:
            process.streak = 0
        for _ in range(300):
            self.run(100)
            members = self.members()
            sides = {process.side for process in members}
            waiting = [process for process in self.running() if not process.view and process.side in sides]
            ranks = {process.seat.rank for process in members}
            if not waiting and all(
                ranks == process.view.workers.keys()
                and (process.refusal or (process.streak > 1 and ranks == set(process.group.ranks)))
                for process in members
            ):
                return members
        raise AssertionError("the job did not settle")
