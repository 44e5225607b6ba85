"""Kills or freezes a random rank at a random moment of mixed work. `make chaos` runs 200 seeds."""

import gc
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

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


def call_once(rng, kept):
    """A value, got in some roundabout way, and the key that it must match."""
    key, a, b = rng.randrange(10**6), rng.randrange(RANKS), rng.randrange(RANKS)
    match rng.randrange(6):
        case 0:
            return rpcdist.rpc_sync(a, np.copy, (data(key),), timeout=NO_LIMIT), key
        case 1:
            return rpcdist.rpc_async(a, data_later, (key,), timeout=NO_LIMIT).wait(), key
        case 2:
            return rpcdist.rpc_async(a, fetch, (relay(b, key),), timeout=NO_LIMIT).wait(), key
        case 3:
            kept.append((rpcdist.rpc_sync(a, relay, (b, key), timeout=NO_LIMIT), key))
        case 4:
            kept.append((rpcdist.rpc_sync(a, lambda rref: rref, (relay(b, key),), timeout=NO_LIMIT), key))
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
        else:
            assert np.array_equal(value, data(key))


def collect_once(group, key):
    me = group.ranks[group.rank]
    match key % 4:
        case 0:
            assert np.array_equal(group.all_reduce(data(key) + me), data(key) * group.size + sum(group.ranks))
        case 1:
            root = key % group.size
            assert np.array_equal(
                group.aio.broadcast(data(key) if group.rank == root else None, root).wait(), data(key)
            )
        case 2:
            assert np.array_equal(group.all_gatherv(data(key + me))[0], np.hstack([data(key + r) for r in group.ranks]))
        case 3:
            for rank, rref in zip(group.ranks, group.all_gather(rpcdist.RRef(data(key + me))), strict=True):
                assert np.array_equal(fetch(rref), data(key + rank))


def work(seed, victim):
    world, stop = rpcdist.world(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(keep_calling, f"{seed}/{world.rank}/{i}", victim, stop) for i in range(2)]
        try:
            with pytest.raises(rpcdist.WorkerLostError) as caught:
                for key in itertools.count():
                    collect_once(world, key)
            assert caught.value.worker.id == victim
            group = world.shrink()
            assert list(group.ranks) == [rank for rank in range(RANKS) if rank != victim]
            for key in range(12):
                collect_once(group, key)
        finally:
            stop.set()
        for caller in callers:
            caller.result()


def let_go_of_everything():
    deadline = time.monotonic() + 30
    while any(rpcdist.stats()[name] for name in ("owned_rrefs", "held_rrefs", "calls_in_flight")):
        assert time.monotonic() < deadline, rpcdist.stats()
        gc.collect()
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_ROUNDS", 8))))
def test_survivors_get_right_values_and_leak_nothing(seed):
    rng = random.Random(seed)
    victim, blow = seed % RANKS, signal.SIGSTOP if seed % 3 == 1 else signal.SIGKILL
    env = {"RPCDIST_PEER_TIMEOUT": 3, "RPCDIST_TRANSPORT": rng.choice(["auto", "tcp"])}
    with Ranks(RANKS, env=env) as ranks:
        ranks.run(data, 0)  # so that importing this module takes none of the victim's time
        fate = threading.Timer(rng.random() ** 2, os.kill, (ranks.pids[victim], blow))
        fate.start()
        try:
            ranks.run(work, seed, victim, dying=[victim])
        finally:
            fate.cancel()
            fate.join()
        ranks.run(gc.collect)
        ranks.run(let_go_of_everything)
