"""When polling goes on and when it stops, by a clock that the tests move."""

import math
from unittest import mock

import pytest

from rpcdist._base.members import Endpoint, Member, WorkerInfo
from rpcdist._transport import busy_poll
from rpcdist._transport.busy_poll import LoopSpinner, SpinWaiter, has_own_core


def member(cores, hostname="here", machine="boot/1"):
    return Member(WorkerInfo("", 0), Endpoint("", 0, "", machine), hostname, 0, b"", 0, cores=frozenset(cores))


@pytest.mark.parametrize(
    ("members", "quota", "polls"),
    [
        pytest.param([member([core]) for core in range(4)], math.inf, True, id="each bound to a core"),
        pytest.param([member([0, 1])] * 2 + [member([2, 3])] * 3, math.inf, True, id="bound to sockets"),
        pytest.param([member([0]), member(range(4))], math.inf, True, id="beside an unbound one"),
        pytest.param([member(range(4))] * 4, 4, True, id="unbound"),
        pytest.param([member([0, 1])] * 3, math.inf, False, id="confined to too few"),
        pytest.param([member([0]), member([0]), member(range(8))], math.inf, False, id="bound to one core"),
        pytest.param([member([0, 1]), member([0]), member([1])], math.inf, False, id="its cores are taken"),
        pytest.param([member([0]), member([])], math.inf, False, id="an unknown mask"),
        pytest.param([member(range(64))] * 2, 1.5, False, id="a small quota"),
        pytest.param([member([0]), member([0], "there", "other/1")], 1, True, id="on two hosts"),
        pytest.param([member([0]), member([0], "there", "boot/2")], 1, False, id="in containers on one core"),
    ],
)
def test_a_worker_polls_only_with_a_core_of_its_own(members, quota, polls):
    assert has_own_core(members[0], members, quota) == polls


def test_the_loops_spinning_ends_and_grows_rare_unless_frames_keep_coming(monkeypatch):
    now, turns = 0.0, []
    monkeypatch.setattr(busy_poll, "monotonic", lambda: now)
    spinner = LoopSpinner(mock.Mock(call_soon=turns.append), may_spin=True)

    def spins_after(frames):
        nonlocal now
        for _ in range(frames):
            spinner.renew()
        spun = bool(turns)
        if spun:
            turns.pop()()
            now += 0.002
            turns.pop()()
        assert not turns
        return spun

    assert all(spins_after(10) for _ in range(10))
    assert [frame for frame in range(20) if spins_after(1)] == [0, 2, 6, 14]


class Conversation:
    """A poller whose answers come after a given time. Each look takes 10 µs."""

    def __init__(self, monkeypatch):
        self.now, self.polled, self.waiter = 100.0, 0.0, SpinWaiter(may_spin=True)
        monkeypatch.setattr(busy_poll, "monotonic", lambda: self.now)
        monkeypatch.setattr(busy_poll, "_yield_core", int)

    def poll(self, milliseconds):
        if milliseconds:
            self.now, self.slept = max(self.now, self.due), True
        else:
            self.now += 10e-6
            self.polled += 10e-6
        return self.now >= self.due

    def sleeps_for(self, seconds):
        self.due, self.slept = self.now + seconds, False
        assert self.waiter.wait(self, math.inf)
        return self.slept


def test_a_peer_that_wakes_slowly_now_and_then_puts_nobody_to_sleep(monkeypatch):
    conversation = Conversation(monkeypatch)
    assert not any(conversation.sleeps_for(800e-6 if turn % 500 == 0 else 20e-6) for turn in range(50_000))


@pytest.mark.parametrize(("seconds", "share"), [(500e-6, 0.25), (1e-3, 0.15), (10e-3, 0.01)])
def test_answers_that_are_always_late_cost_little_polling(monkeypatch, seconds, share):
    conversation = Conversation(monkeypatch)
    while conversation.now < 110:
        conversation.sleeps_for(seconds)
    assert 0 < conversation.polled < 10 * share
