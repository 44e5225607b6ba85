"""Kills or freezes a random rank at a random moment of mixed work. `make chaos` runs 200 seeds.

Meanwhile the other ranks are stalled and starved of descriptors, and cancel what they start. None of them may be lost.
"""

import contextlib
import gc
import itertools
import os
import random
import resource
import signal
import threading
import time
import traceback
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import rpcdist
from rpcdist.testing import Ranks

RANKS = 4
NO_LIMIT = float("inf")


def data(key):
    return np.arange([3, 5_000, 300_000][key % 3]) + key


async def data_later(key):
    return data(key)


def fetch(rref):
    return rref.to_here(NO_LIMIT)


def relay(to, key):
    return rpcdist.remote(to, data, (key,), timeout=NO_LIMIT)


def starved(error):
    return "Too many open files" in str(error)


def wait_or_give_up(rng, future):
    """The result, or now and then CancelledError."""
    if rng.random() < 0.2:
        with contextlib.suppress(rpcdist.RpcTimeoutError):
            return future.wait(rng.random() ** 3 / 100)
        future.cancel()
    return future.wait()


def call_once(rng, kept):
    """A value, got in some roundabout way, and the key that it must match."""
    key, a, b = rng.randrange(10**6), rng.randrange(RANKS), rng.randrange(RANKS)
    match rng.randrange(7):
        case 0:
            return rpcdist.rpc_sync(a, np.copy, (data(key),), timeout=NO_LIMIT), key
        case 1:
            return wait_or_give_up(rng, rpcdist.rpc_async(a, data_later, (key,), timeout=NO_LIMIT)), key
        case 2:
            return wait_or_give_up(rng, rpcdist.rpc_async(a, fetch, (relay(b, key),), timeout=NO_LIMIT)), key
        case 3:
            kept.append((rpcdist.rpc_sync(a, relay, (b, key), timeout=NO_LIMIT), key))
        case 4:
            kept.append((rpcdist.rpc_sync(a, lambda rref: rref, (relay(b, key),), timeout=NO_LIMIT), key))
        case 5:
            return wait_or_give_up(rng, rpcdist.rpc_async(a, np.copy, (data(key),), timeout=NO_LIMIT)), key
        case _:
            kept.append((relay(a, key), key))
    rref, key = kept.pop(rng.randrange(len(kept))) if len(kept) > 5 else rng.choice(kept)
    return fetch(rref), key


def keep_calling(seed, victim, stop):
    rng, kept = random.Random(seed), []
    while not stop.is_set():
        try:
            value, key = call_once(rng, kept)
        except rpcdist.WorkerLostError as error:
            assert error.worker.id == victim
        except rpcdist.RpcdistError as error:
            assert starved(error)
        except CancelledError:
            pass
        else:
            assert np.array_equal(value, data(key))


def insist(rng, start):
    """Repeat a send or a recv until it works. One that does not must leave no trace."""
    while True:
        try:
            return wait_or_give_up(rng, start())
        except rpcdist.RpcdistError as error:
            assert starved(error)
        except CancelledError:
            pass


def keep_sending(seed, to, stop):  # noqa: RET503
    rng, world = random.Random(seed), rpcdist.world()
    for key in itertools.count():
        message = None if stop.is_set() else data(key)
        insist(rng, partial(world.aio.send, message, to))
        if message is None:
            return key


def keep_receiving(seed, source):  # noqa: RET503
    rng, world = random.Random(seed), rpcdist.world()
    for key in itertools.count():
        if (message := insist(rng, partial(world.aio.recv, source))) is None:
            return key
        assert np.array_equal(message, data(key))


def collect_once(group, key, wait):
    me = group.ranks[group.rank]
    match key % 4:
        case 0:
            assert np.array_equal(group.all_reduce(data(key) + me), data(key) * group.size + sum(group.ranks))
        case 1:
            root = key % group.size
            assert np.array_equal(wait(group.aio.broadcast(data(key) if group.rank == root else None, root)), data(key))
        case 2:
            assert np.array_equal(group.all_gatherv(data(key + me))[0], np.hstack([data(key + r) for r in group.ranks]))
        case 3:
            for rank, rref in zip(group.ranks, group.all_gather(rpcdist.RRef(data(key + me))), strict=True):
                assert np.array_equal(fetch(rref), data(key + rank))


def keep_collecting(seed, victim, calm):
    """Repair the group after each failure. End once a dozen collectives have worked without the victim."""
    rng, group, key, streak, broken = random.Random(seed), rpcdist.world(), 0, 0, False
    while streak < 12:
        try:
            if broken:
                group, broken = group.shrink(), False
            is_calm = calm.exists() and victim not in group.ranks
            key = group.all_reduce(key + 1, "max")
            streak = group.all_reduce(streak + 1 if is_calm else 0, "min")
            collect_once(group, key, rpcdist.Future.wait if is_calm else partial(wait_or_give_up, rng))
        except (rpcdist.RpcdistError, CancelledError) as error:
            assert not streak, error
            if isinstance(error, rpcdist.WorkerLostError):
                assert error.worker.id == victim
            else:
                assert isinstance(error, rpcdist.GroupBrokenError | CancelledError) or starved(error)
            broken = True
    return group.ranks


def work(seed, victim, calm):
    """Returns how many messages this rank sent and received."""
    me, stop = rpcdist.world().rank, threading.Event()
    seed = f"{seed}/{me}"
    survivors = [rank for rank in range(RANKS) if rank != victim]
    ring = survivors if me in survivors else [me]
    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(keep_calling, f"{seed}/{i}", victim, stop) for i in range(2)]
        sent = pool.submit(keep_sending, f"{seed}/send", ring[(ring.index(me) + 1) % len(ring)], stop)
        received = pool.submit(keep_receiving, f"{seed}/recv", ring[ring.index(me) - 1])
        for task in (*callers, sent, received):
            task.add_done_callback(lambda task: task.exception() and traceback.print_exception(task.exception()))
        try:
            assert keep_collecting(seed, victim, calm) == survivors
        finally:
            stop.set()
        for caller in callers:
            caller.result()
    assert [worker.id for worker in rpcdist.workers()] == survivors
    return sent.result(), received.result()


def stall(pid, seconds):
    os.kill(pid, signal.SIGSTOP)
    time.sleep(seconds)
    os.kill(pid, signal.SIGCONT)


def starve(pid, seconds):
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (12, hard))  # fewer than a worker holds
    time.sleep(seconds)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))


def trouble(rng, pids, calm):
    try:
        end = time.monotonic() + 1.5
        while time.monotonic() < end:
            time.sleep(rng.random() / 5)
            rng.choice([stall, starve])(rng.choice(pids), rng.random() / 2)
    finally:
        calm.touch()


def let_go_of_everything():
    deadline = time.monotonic() + 30
    while any(rpcdist.stats()[name] for name in ("owned_rrefs", "held_rrefs", "calls_in_flight")):
        assert time.monotonic() < deadline, rpcdist.stats()
        gc.collect()
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_ROUNDS", 8))))
def test_survivors_get_right_values_and_leak_nothing(seed, tmp_path):
    rng = random.Random(seed)
    victim, blow = seed % RANKS, signal.SIGSTOP if seed % 3 == 1 else signal.SIGKILL
    env = {"RPCDIST_PEER_TIMEOUT": 3, "RPCDIST_TRANSPORT": rng.choice(["auto", "tcp"])}
    with Ranks(RANKS, env=env) as ranks:
        ranks.run(data, 0)  # so that importing this module takes none of the victim's time
        fate = threading.Timer(rng.random() ** 2, os.kill, (ranks.pids[victim], blow))
        others = [pid for rank, pid in enumerate(ranks.pids) if rank != victim]
        troubles = threading.Thread(target=trouble, args=(rng, others, tmp_path / "calm"))
        fate.start()
        troubles.start()
        try:
            counts = [each for each in ranks.run(work, seed, victim, tmp_path / "calm", dying=[victim]) if each]
        finally:
            fate.cancel()
            fate.join()
            troubles.join()
        assert all(counts[index - 1][0] == received for index, (_, received) in enumerate(counts))
        ranks.run(gc.collect)
        ranks.run(let_go_of_everything)
