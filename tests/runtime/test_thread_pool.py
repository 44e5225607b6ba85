import queue
import threading
from functools import partial

import pytest

from rpcdist._runtime import thread_pool as module
from rpcdist._runtime.loop_thread import LoopThread
from rpcdist._runtime.thread_pool import GuardedTask, ThreadPool

PATIENCE = 30


@pytest.fixture
def make_pool():
    pools = []
    yield lambda *args: pools.append(ThreadPool("rpcdist-test", *args)) or pools[-1]
    for pool in pools:
        pool.drain(PATIENCE)


def test_every_task_runs_once_even_after_one_fails(make_pool, caplog):
    pool, done = make_pool(), queue.Queue()
    pool.submit(lambda: 1 / 0)
    for number in range(5000):
        pool.submit(partial(done.put, number))
    assert sorted(done.get(timeout=PATIENCE) for _ in range(5000)) == list(range(5000))
    pool.drain(PATIENCE)
    assert done.empty() and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("computing", [False, True])
def test_it_grows_when_tasks_wait_on_locks_of_their_own(make_pool, computing):
    count = module._SLOTS + 6
    pool, passed = make_pool(), threading.Event()
    barrier = threading.Barrier(count, passed.set, PATIENCE)
    for _ in range(count):
        pool.submit(barrier.wait)
    while computing and not passed.is_set() and not barrier.broken:
        pass
    assert passed.wait(PATIENCE)


def test_at_the_limit_stalled_tasks_are_refused_and_inline_tasks_count(make_pool, monkeypatch):
    monkeypatch.setattr(module, "_OVERLOAD_TICKS", 3)
    refused, started, finish = queue.Queue(), threading.Event(), threading.Event()
    pool = make_pool(2, refused.put)

    def extra():
        raise AssertionError("it ran")

    def inline_task():
        assert not pool.run_inline(extra)
        pool.submit(extra)
        assert refused.get(timeout=PATIENCE) is extra

    pool.submit(lambda: started.set() or finish.wait(PATIENCE))
    try:
        assert started.wait(PATIENCE) and pool.run_inline(inline_task)
    finally:
        finish.set()


def test_idle_threads_end(make_pool, monkeypatch):
    monkeypatch.setattr(module, "_IDLE_SECONDS", 0.01)
    pool, threads = make_pool(), queue.Queue()
    for _ in range(2):
        pool.submit(lambda: threads.put(threading.current_thread()))
        thread = threads.get(timeout=PATIENCE)
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_without_threads_a_guarded_task_fails_and_another_runs_later(make_pool, monkeypatch):
    monkeypatch.setattr(module, "_RETRY_SECONDS", 0.005)
    pool, ended, io = make_pool(), queue.Queue(), LoopThread("rpcdist-test")
    threading.stack_size(1 << 60)  # no system has that much
    try:
        pool.submit(partial(ended.put, "plain"))
        pool.submit(GuardedTask(partial(ended.put, "guarded"), ended.put))
        assert "thread" in str(ended.get(timeout=PATIENCE))
        threading.stack_size(0)
        assert ended.get(timeout=PATIENCE) == "plain"
        pool.submit(GuardedTask(lambda: 1 / 0, ended.put))
        assert isinstance(ended.get(timeout=PATIENCE), ZeroDivisionError)
    finally:
        threading.stack_size(0)
        io.stop()
