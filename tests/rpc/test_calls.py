import asyncio
import concurrent.futures
import functools
import math
import operator
import os
import pickle
import threading
from datetime import timedelta

import numpy as np
import pytest

import rpcdist
from rpcdist import rpc_async, rpc_sync
from rpcdist.functions import async_execution
from tests import bigdata
from tests.rpc import kit

pytestmark = pytest.mark.usefixtures("on_rank_0")

FORMS = {
    "sync": rpc_sync,
    "async": lambda *args, **kwargs: rpc_async(*args, **kwargs).wait(),
    "remote": lambda *args, **kwargs: rpcdist.remote(*args, **kwargs).to_here(),
}
every_form = pytest.mark.parametrize("form", FORMS)


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x

    async def later(self, x):
        return self.factor * x


@every_form
def test_any_callable_runs(form):
    call, six = FORMS[form], 6
    assert call(1, operator.mul, (2, 3)) == 6
    assert call(1, int, ["110"], {"base": 2}) == 6
    assert call(1, lambda: six) == 6
    assert call(1, Scaler(2), (3,)) == 6
    assert call(1, Scaler(2).later, (3,)) == 6
    assert call(1, kit.echo_async, kwargs={"value": 6}) == 6
    assert call(1, functools.partial(kit.echo_async, 6)) == 6
    assert call(1, lambda: None) is None


def test_a_worker_is_given_by_name_rank_or_info():
    info = rpcdist.get_worker_info("worker2")
    assert (info.name, info.id) == ("worker2", 2)
    assert {rpc_sync(to, rpcdist.get_worker_info) for to in ("worker2", 2, np.int64(2), info)} == {info}
    assert pickle.loads(pickle.dumps(info)) == info
    assert [worker.id for worker in rpcdist.workers()] == [0, 1, 2]


@pytest.mark.parametrize("start", [rpc_sync, rpc_async, rpcdist.remote])
def test_bad_arguments_raise_at_once(start):
    for to in ("nobody", 3, -1):
        with pytest.raises(ValueError, match="has no worker"):
            start(to, int)
    with pytest.raises(TypeError, match="name, rank or WorkerInfo"):
        start(1.0, int)
    with pytest.raises(TypeError, match="function itself"):
        start(1, "int")
    with pytest.raises(TypeError, match=r"args=\(x,\)"):
        start(1, len, "abc")
    with pytest.raises(TypeError, match="kwargs must be a dict"):
        start(1, len, (), [1])
    with pytest.raises(ValueError, match="timeout"):
        start(1, int, timeout=-1)
    with pytest.raises(TypeError, match="timeout"):
        start(1, int, timeout="1")


def test_times_may_be_timedeltas_or_infinite():
    for call in FORMS.values():
        assert call(1, int, timeout=timedelta(seconds=30)) == call(1, int, timeout=math.inf) == 0


@every_form
@pytest.mark.parametrize("size", [10, 2**20])
def test_a_call_to_oneself_copies_its_arguments(form, size):
    mine = np.zeros(size)
    theirs = FORMS[form](0, lambda array: np.add(array, 1, out=array), (mine,))
    assert not mine.any() and theirs.all()


def test_small_arguments_are_copied_at_once():
    array, futures = np.zeros(7000), []
    for value in range(50):
        array[:] = value
        futures.append(rpc_async(1, np.unique, (array,)))
    assert [list(found) for found in rpcdist.wait_all(futures)] == [[value] for value in range(50)]


@every_form
def test_payloads_around_the_eager_limit_arrive_whole_and_writable(form):
    sent = [bigdata.fill(np.empty(size, np.uint8), size) for size in (0, 2000, *range(65_300, 65_700, 40), 5 << 20)]
    received = [FORMS[form](1, kit.echo, (array,)) for array in sent]
    for before, after in zip(sent, received, strict=True):
        assert np.array_equal(before, after) and after.flags.writeable


def test_each_reply_finds_its_call():
    def work(base):
        futures = [rpc_async(1 + i % 2, (kit.echo, kit.echo_async)[i % 3 == 0], (base + i,)) for i in range(300)]
        return [rpc_sync(1, kit.echo, (base + i,)) for i in range(100)], rpcdist.wait_all(futures)

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        for base, (blocking, started) in enumerate(threads.map(work, range(0, 6000, 1000))):
            assert started == list(range(1000 * base, 1000 * base + 300)) and blocking == started[:100]


def bounce(form, depth):
    return 1 + FORMS[form](1 - rpcdist.get_worker_info().id, bounce, (form, depth - 1)) if depth else 0


@every_form
def test_calls_nest_100_deep(form):
    assert bounce(form, 100) == 100


@every_form
def test_200_chains_nest_at_once(form):
    assert rpcdist.wait_all([rpc_async(1, bounce, (form, 3)) for _ in range(200)]) == [3] * 200


def test_handlers_that_wait_for_each_other_all_get_threads():
    rpc_sync(1, lambda: kit.note(threading.Barrier(150, timeout=kit.PATIENCE)))
    assert sorted(rpcdist.wait_all([rpc_async(1, lambda: kit.notes[0].wait()) for _ in range(150)])) == [*range(150)]


def test_run_on_all_runs_everywhere_at_once():
    assert rpcdist.run_on_all(lambda: rpcdist.get_worker_info().name) == {0: "worker0", 1: "worker1", 2: "worker2"}
    assert rpcdist.run_on_all(lambda x: rpcdist.world().all_reduce(x), (2,)) == {0: 6, 1: 6, 2: 6}


def test_run_on_all_raises_the_first_failure_and_cancels_the_rest():
    async def fail_on_2():
        if rpcdist.get_worker_info().id != 2:
            await kit.until_cancelled()
        await asyncio.to_thread(kit.await_note, 1, "waiting")
        raise KeyError("two")

    with pytest.raises(KeyError, match="two"):
        rpcdist.run_on_all(fail_on_2)
    kit.await_note(1, "cancelled")


def test_stats_count_calls_and_bytes():
    before = rpcdist.stats()
    future = rpc_async(1, kit.at_gate, (bytes(10**6),))
    assert rpcdist.stats()["calls_in_flight"] == 1
    kit.open_gate(1)
    future.wait()
    after = rpcdist.stats()
    assert after["calls_in_flight"] == 0
    for name in ("bytes_sent", "bytes_received"):
        assert 10**6 < after[name] - before[name] < 1.1 * 10**6


def test_a_future_shows_its_call_and_state():
    future = rpc_async(1, kit.at_gate)
    assert repr(future) == "<rpcdist.Future pending: at_gate on worker1 (rank 1)>"
    kit.open_gate(1)
    future.wait()
    assert repr(future) == "<rpcdist.Future done: at_gate on worker1 (rank 1)>"


def test_callbacks_may_block_and_call():
    chained = rpc_async(1, kit.at_gate, (2,)).then(lambda done: rpc_sync(2, pow, (done.value(), 5)))
    kit.open_gate(1)
    assert chained.wait() == 32


class SlowToLoad:
    def __reduce__(self):
        return kit.at_gate, ("loaded",)


def test_slow_unpickling_holds_up_no_other_call():
    argument, result = rpc_async(1, kit.echo, (SlowToLoad(),)), rpc_async(1, SlowToLoad).then(rpcdist.Future.value)
    kit.await_note(1, "waiting")
    assert rpc_async(1, os.getpid).wait() != os.getpid()
    kit.open_gate(0)
    kit.open_gate(1)
    assert argument.wait() == result.wait() == "loaded"


# async_execution


@async_execution
def relay(to, func, *args):
    return rpc_async(to, func, args)


@every_form
def test_async_execution_replies_with_the_futures_outcome(form):
    assert FORMS[form](1, relay, (2, pow, 2, 5)) == 32
    assert FORMS[form](1, functools.partial(relay, 2), (pow, 2, 5)) == 32
    with pytest.raises(ZeroDivisionError):
        FORMS[form](1, relay, (2, divmod, 1, 0))


@pytest.mark.parametrize("kind", [rpcdist.Future, concurrent.futures.Future])
def test_calls_may_share_a_future_and_one_may_give_up(kind):
    rpc_sync(1, lambda: kit.note(kind()))
    shared = async_execution(lambda: kit.notes[0])
    futures = [rpc_async(1, shared) for _ in range(100)]
    kit.eventually(lambda: kit.stat(1, "calls_being_served") == 101)
    futures.pop().cancel()
    kit.eventually(lambda: kit.stat(1, "calls_being_served") == 100)
    rpc_sync(1, lambda: kit.notes[0].set_result("batch"))
    assert rpcdist.wait_all(futures) == ["batch"] * 99


async def test_async_execution_takes_a_future_of_another_loop():
    kit.note(asyncio.ensure_future(asyncio.sleep(0.05, "slept")))
    assert await rpc_async(0, async_execution(lambda: kit.notes[0])) == "slept"


def test_async_execution_misused():
    with pytest.raises(TypeError, match="returned int, not a future"):
        rpc_sync(1, async_execution(lambda: 1))
    with pytest.raises(TypeError, match="async_execution"):
        rpc_sync(1, rpcdist.Future)
    with pytest.raises(TypeError, match="Put @staticmethod above"):
        async_execution(staticmethod(int))


# Event loops


async def test_both_forms_work_on_a_loop_that_runs_no_handlers():
    assert rpc_sync(1, pow, (2, 5)) == await rpc_async(1, pow, (2, 5)) == 32
    assert await asyncio.gather(*(rpc_async(1, kit.echo_async, (i,)) for i in range(20))) == list(range(20))
    rref = rpcdist.remote(1, pow, (2, 5))
    assert rref.to_here() == await rref == 32


BLOCKING = {
    "rpc_sync": (lambda: rpc_sync(2, int), r"await rpcdist\.rpc_async"),
    "wait": (lambda: rpcdist.Future().wait(), "await future"),
    "wait_all": (lambda: rpcdist.wait_all([rpcdist.Future()]), r"await asyncio\.gather"),
    "run_on_all": (lambda: rpcdist.run_on_all(int), r"await asyncio\.gather"),
    "to_here": (lambda: rpcdist.remote(2, int).to_here(), "await rref"),
    "proxy": (lambda: rpcdist.remote(2, list).rpc_sync().copy(), r"await rref\.rpc_async\(\)\.copy"),
    "shutdown": (rpcdist.shutdown, r"await rpcdist\.aio\.shutdown"),
    "serve": (rpcdist.serve, r"await rpcdist\.aio\.serve"),
}


@pytest.mark.parametrize("name", BLOCKING)
def test_blocking_in_a_coroutine_handler_names_the_awaitable_form(name):
    async def handler():
        BLOCKING[name][0]()

    with pytest.raises(rpcdist.RpcdistError, match=BLOCKING[name][1]):
        rpc_sync(1, handler)


def test_a_handler_cannot_shut_down_gracefully():
    async def handler():
        await rpcdist.aio.shutdown()

    for func in (rpcdist.shutdown, handler):
        with pytest.raises(rpcdist.RpcdistError, match="A handler cannot shut down"):
            rpc_sync(1, func)
