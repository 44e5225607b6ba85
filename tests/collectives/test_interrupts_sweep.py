"""Each operation of groups, interrupted at every step in every way. `test_messages.py` checks what `recv` keeps."""

import concurrent.futures
import contextlib
import gc
import itertools
import os
import signal
import threading
import time
import zlib

import numpy as np
import pytest

import rpcdist
from rpcdist import Future, RpcdistError
from rpcdist._api import current
from rpcdist._runtime.interrupts import beneath
from rpcdist.testing import Ranks
from tests import interrupts
from tests.collectives.support import assert_same, assert_works, data, eventually

PATIENCE = 20
SIZES = {"small": 10, "large": 200_000}

# Each takes a group of two in either form, this member's array, and an `out` of twice that length.
MOVERS = {
    "all_reduce": lambda g, x, out: g.all_reduce(x),
    "all_reduce, out": lambda g, x, out: g.all_reduce(x, out=out[: len(x)]),
    "all_reduce, own op": lambda g, x, out: g.all_reduce(x, np.add, out=out[: len(x)]),
    "reduce": lambda g, x, out: g.reduce(x, out=out[: len(x)]),
    "reduce_scatter": lambda g, x, out: g.reduce_scatter(x, out=out[: len(x) // 2]),
    "scan": lambda g, x, out: g.scan(x, out=out[: len(x)]),
    "exscan": lambda g, x, out: g.exscan(x, out=out[: len(x)]),
    "broadcast": lambda g, x, out: g.broadcast(x, 1, out=out[: len(x)]),
    "gather": lambda g, x, out: g.gather(x),
    "all_gather": lambda g, x, out: g.all_gather({"x": x}),
    "scatter": lambda g, x, out: g.scatter([x, x], 1, out=out[: len(x)]),
    "all_to_all": lambda g, x, out: g.all_to_all([x, x]),
    "gatherv": lambda g, x, out: g.gatherv(x, out=out),
    "all_gatherv": lambda g, x, out: g.all_gatherv(x, out=out),
    "scatterv": lambda g, x, out: g.scatterv(x, None, 1, out=out[: len(x) // 2]),
    "all_to_allv": lambda g, x, out: g.all_to_allv(x, None, out=out[: len(x)]),
}
OTHERS = {
    "barrier": lambda g, x, out: g.barrier(),
    "references": lambda g, x, out: g.all_gather(rpcdist.RRef(1)),
    "split": lambda g, x, out: g.split(0),
    "subgroup": lambda g, x, out: g.subgroup([1, 0]),
    "intergroup": lambda g, x, out: g.intergroup([0], [1]),
    "shrink": lambda g, x, out: g.shrink(),
    "close": lambda g, x, out: g.close(),
    "merge": lambda g, x, out: g.merge(),
}
OPERATIONS = MOVERS | OTHERS
CASES = [(name, size, "used") for name in MOVERS for size in SIZES] + [(name, "small", "used") for name in OTHERS]
CASES += [(name, "small", "intergroup") for name in ("all_reduce", "all_gather", "shrink", "close", "merge")]
CASES += [(name, size, "new") for name in ("all_reduce, out", "broadcast") for size in SIZES]
CASES += [("all_reduce, out", "small", "used once")]
CASES.remove(("merge", "small", "used"))
# The others differ from these only in their algorithm, which an `aio` form runs on another thread.
AIO_CASES = [case for case in CASES if case[0] == "all_reduce, out" or case[0] in OTHERS]

EVERY_STEP = bool(os.environ.get("INTERRUPT_EVERY_STEP"))


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


def comparable(result):
    if isinstance(result, rpcdist.Group | rpcdist.InterGroup):
        return result.ranks
    if isinstance(result, list | tuple):
        return [comparable(each) for each in result]
    return result.owner().id if isinstance(result, rpcdist.RRef) else result


def holdings():
    worker = current.get()
    idle = sum(map(len, worker._transport.channels._idle.copy().values()))
    served = sum(thread.name == "rpcdist-data" for thread in threading.enumerate())
    return (
        len(worker._transport.channels._open) - idle - served,
        len(worker._registry.waits()),
        rpcdist.stats()["owned_rrefs"],
    )


class Trial:
    """One operation on a group of its own. It is interrupted on one rank, while the other calls it as `aio`."""

    def __init__(self, case, form):
        world = rpcdist.world()
        self.name, size, kind = case
        self.form, self.peer = form, 1 - world.rank
        self.group = world.intergroup([0], [1]) if kind == "intergroup" else world.split(0)
        for _ in range({"new": 0, "used once": 1}.get(kind, 2)):  # the second collective starts an engine
            self.group.barrier()
        self.x = data(world.rank, SIZES[size], np.int32)
        self.out = np.zeros(2 * len(self.x), np.int32)
        self.results = []

    def start(self, form):
        result = OPERATIONS[self.name](self.group.aio if form == "aio" else self.group, self.x, self.out)
        self.results.append(result)
        if form == "aio":
            self.results[0] = result.wait()

    def cancel(self):
        if self.results and isinstance(self.results[0], Future):
            self.results[0].cancel()

    def interrupted(self, step, interruption):
        """Return whether it had such a step, and whether it ended with a result."""

        def run():
            with contextlib.suppress(concurrent.futures.CancelledError):
                self.start(self.form)

        reached = interrupts.at_step(step, interruption, run)
        if self.results and isinstance(future := self.results[0], Future):  # Ctrl-C ends only the waiting
            self.results.clear()
            with contextlib.suppress(concurrent.futures.CancelledError):
                self.results.append(future.wait(PATIENCE))
        if not self.results:
            self.out[:] = 7
        rpcdist.world().send(bool(self.results), self.peer)
        return reached

    def undisturbed(self):
        result = OPERATIONS[self.name](self.group.aio, self.x, self.out)
        if rpcdist.world().recv(self.peer, timeout=PATIENCE):
            with contextlib.suppress(rpcdist.GroupBrokenError):  # a cancellation may come too late to stop the other
                self.results.append(result.wait(PATIENCE))
        elif not result.cancel():
            with contextlib.suppress(RpcdistError):
                result.value()

    def repair(self):
        """If only one member called the operation, the two are a call apart. A `shrink` on each brings them in step."""
        if self.name == "close":
            self.group.close()
            with pytest.raises(rpcdist.GroupBrokenError, match="closed"):
                self.group.barrier(timeout=PATIENCE)
            return
        # A message in a lane can overtake a frame that revokes, but the answer to a call cannot.
        rpcdist.rpc_async(self.peer, int, timeout=PATIENCE).wait()
        rpcdist.world().sendrecv(None, self.peer, self.peer, timeout=PATIENCE)
        assert self.group.shrink(timeout=PATIENCE) is self.group
        ranks = self.group.all_gather(rpcdist.world().rank, timeout=PATIENCE)
        assert ranks == ([0, 1] if isinstance(self.group, rpcdist.Group) else [self.peer])


class Intruder:
    """What a finalizer or signal handler does, on a group of one. Starting must work; waiting works or is refused."""

    def __init__(self):
        self.group = rpcdist.world().subgroup([rpcdist.world().rank])
        self.started = []

    def __call__(self):
        g = self.group
        self.started += [(g.aio.all_reduce(1), 1), (g.aio.split(0), g.ranks), (g.aio.subgroup([0]), g.ranks)]
        self.started += [(g.aio.sendrecv(2, 0, 0), 2), (self.doomed.aio.close(), None)]
        for wait, result in (lambda: g.all_gather(3), [3]), (lambda: g.split(0).size, 1):
            try:
                assert wait() == result
            except RpcdistError as error:
                assert "finalizer or signal handler" in str(error)

    def prepare(self):
        self.doomed = self.group.split(0)

    def check(self):
        while self.started:
            future, result = self.started.pop()
            assert comparable(future.wait(PATIENCE)) == result


def sweep(case, form, how, stride):
    world, before = rpcdist.world(), holdings()
    victim = zlib.crc32(repr((case, form, how)).encode()) % 2  # the lower rank dials, and the higher accepts
    plain = Trial(case, form)
    plain.start(form)
    expected, intruder = comparable(plain.results[0]), Intruder()
    world.barrier()
    del plain
    for step in itertools.count(zlib.crc32(repr(case).encode()) % stride, stride):
        trial, reached = Trial(case, form), None
        try:
            if world.rank != victim:
                trial.undisturbed()
            elif how in ("Ctrl-C", "cancellation"):
                reached = trial.interrupted(
                    step, interrupts.ctrl_c if how == "Ctrl-C" else interrupts.handler(trial.cancel)
                )
            else:
                intruder.prepare()
                kind = interrupts.finalizer if how == "finalizer" else interrupts.handler
                reached = trial.interrupted(step, kind(intruder))
                intruder.check()
                assert trial.results
            if trial.results:
                assert_same(comparable(trial.results[0]), expected)
            trial.repair()
            assert trial.results or world.rank != victim or (trial.out == 7).all()
        except BaseException as error:
            error.add_note(f"The interruption came at step {step}, on rank {victim}.")
            raise
        if not world.broadcast(reached, victim, timeout=PATIENCE):
            break
    del trial, intruder
    assert_works(world)

    deadline = time.monotonic() + 10
    while any(now > then for now, then in zip(holdings(), before, strict=True)):
        assert time.monotonic() < deadline, f"channels, groups, references: {holdings()}, and {before} before"
        gc.collect()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "form", "how"),
    [(case, "blocking", how) for case in CASES for how in ("Ctrl-C", "finalizer", "signal handler")]
    + [(case, "aio", how) for case in AIO_CASES for how in ("Ctrl-C", "cancellation", "finalizer", "signal handler")],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_the_group_works_or_can_be_repaired(ranks, case, form, how):
    if form == "aio" or case[0] in OTHERS:
        stride = 3 if how == "Ctrl-C" else 11
    else:
        stride = (13 if how == "Ctrl-C" else 97) * (3 if case[1] == "large" else 1)
    ranks.run(lambda: assert_works(rpcdist.world()))
    ranks.run(sweep, case, form, how, 1 if EVERY_STEP else stride)


@pytest.mark.parametrize("kind", [interrupts.finalizer, interrupts.handler])
def test_a_collective_on_top_of_its_own_group_keeps_its_place_or_is_refused(ranks, kind):
    def check():
        g = rpcdist.world().subgroup([0])

        def intrude():
            started.append((g._state.comm.next_seq, g.aio.all_reduce(2), g._state.comm.next_seq))
            for wait in (lambda: g.all_reduce(2), started[0][1].wait):
                try:
                    assert wait() == 2
                except RpcdistError as error:
                    assert "finalizer or signal handler" in str(error)

        def operate():
            assert g.all_reduce(1) == g.aio.all_reduce(1).wait() == 1

        for step in itertools.count():
            started = []
            if not interrupts.at_step(step, kind(intrude), operate):
                assert step > 10
                break
            before, future, after = started[0]
            assert after == before + 1 and future.wait(PATIENCE) == 2

    ranks.run(check, on=[0])


def test_a_handler_cannot_wait_behind_the_collective_that_sleeps_beneath_it(ranks):
    def check():
        world = rpcdist.world()
        g = world.split(0)
        g.barrier()
        if world.rank == 1:
            world.recv(0)
            assert (g.all_reduce(1), g.all_reduce(2)) == (2, 4)
            return
        later = []

        def on_signal(*_):
            if not later and "sleep_on" in "".join(beneath()) and g._state.comm.running is not None:
                later.append(g.aio.all_reduce(2))
                for_futures = later[0].wait, lambda: rpcdist.wait_all(later)
                for wait in g.barrier, g.shrink, *for_futures, lambda: g.split(0), lambda: g.all_reduce(1):
                    with pytest.raises(RpcdistError, match="would wait for the group's all_reduce"):
                        wait()
                world.send(None, 1)

        before = signal.signal(signal.SIGALRM, on_signal)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        try:
            assert (g.all_reduce(1), later[0].wait()) == (2, 4)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    ranks.run(check)


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("victim", [0, 1])
def test_an_op_that_outlasts_a_cancellation_leaves_out_alone(ranks, size, victim):
    """Only one member stalls, since its `op` may begin before the slice that the other needs has left."""

    def check():
        entered, resume, world = threading.Event(), threading.Event(), rpcdist.world()

        def stall(left, right):
            entered.set()
            assert world.rank != victim or resume.wait()
            return left + right

        with world.split(0) as g:
            out = np.zeros(SIZES[size], np.int32)
            future = g.aio.all_reduce(data(0, len(out), np.int32), stall, out=out)
            if world.rank != victim:
                with pytest.raises(rpcdist.GroupBrokenError, match="cancelled"):
                    future.wait(PATIENCE)
                return
            assert entered.wait(PATIENCE)
            assert future.cancel()
            out[:] = 7
            resume.set()
            eventually(lambda: g._state.comm.running is None)
            assert (out == 7).all()

    ranks.run(check)
