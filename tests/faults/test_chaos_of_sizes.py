"""Workers join, leave, die and are stalled at random moments of a training loop, while clients come and go.

`make chaos` runs 200 seeds.
"""

import contextlib
import gc
import os
import random
import signal
import threading
import time

import numpy as np
import pytest

import rpcdist
from tests.elastic.support import found, join, pool, state
from tests.faults.test_chaos import data, let_go_of_everything, stall

FOUNDERS, PROCESSES = 3, 5
KEEPER = 2  # it stays throughout, so that the group never loses all its members


def step_once(group, step):
    """Returns the update. It also hands references round, which their owners must get back."""
    refs = group.all_gather(rpcdist.RRef(data(step)))
    assert np.array_equal(refs[step % group.size].to_here(), data(step))
    return group.all_reduce(data(step), "max")[-1]


def train(is_done):
    """Returns the step and the total, once `is_done` has held on the keeper with everybody in the group."""
    group, step, total, is_last = None, 0, 0, False
    while True:
        previous, group = group, rpcdist.regroup()
        try:
            if group is not previous:
                step, total = group.broadcast((step, total))
            update, ok = step_once(group, step), True
            is_last = any(group.all_gather(is_done(group)))
        except (rpcdist.WorkerLostError, rpcdist.GroupBrokenError):
            ok = False
        if group.agree(ok):
            step, total = step + 1, total + update
            if is_last:
                assert total == sum(data(each)[-1] for each in range(step))
                return step, group.ranks
        if state.get("leaves at", np.inf) < time.monotonic():
            return None


def live(seed, index, fates, directory):
    rng, fate = random.Random(f"{seed}/{index}"), fates[index]
    if fate == "dies":
        threading.Timer(rng.random() * 1.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
    if index >= FOUNDERS:
        time.sleep(rng.random() / 2)
        with rpcdist.connect(join_timeout=60), contextlib.suppress(rpcdist.WorkerLostError):
            assert np.array_equal(rpcdist.remote(KEEPER, data, (index,)).to_here(), data(index))
        join(elastic=True, join_timeout=60)
    if fate == "comes back":
        state["leaves at"] = time.monotonic() + rng.random()
        assert train(lambda group: False) is None
        rpcdist.leave()
        del state["leaves at"]
        join(elastic=True, join_timeout=60)
    if fate != "dies":
        (directory / str(index)).write_text(str(state["agent"].rank))
    staying = [directory / str(each) for each in range(PROCESSES) if fates[each] != "dies"]

    def is_done(group):
        final = {path.read_text() if path.exists() else "" for path in staying}
        return index == KEEPER and (directory / "calm").exists() and final == set(map(str, group.ranks))

    return train(is_done)


def trouble(rng, pids, directory):
    try:
        for _ in range(3):
            time.sleep(rng.random() / 3)
            stall(rng.choice(pids), rng.random() / 4)
    finally:
        (directory / "calm").touch()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_ROUNDS", 8))))
def test_the_members_end_with_one_state_and_leak_nothing(seed, tmp_path):
    rng = random.Random(seed)
    fates = ["stays" if i == KEEPER else rng.choice(["stays", "dies", "comes back"]) for i in range(PROCESSES)]
    with pool(PROCESSES, RPCDIST_PEER_TIMEOUT=5, RPCDIST_TRANSPORT=rng.choice(["auto", "tcp"])) as ranks:
        pids = ranks.pids
        ranks.run(data, 0)
        found(ranks, FOUNDERS)
        ranks.run(lambda: rpcdist.regroup(min_size=FOUNDERS).barrier(), on=range(FOUNDERS))
        staying = [pid for pid, fate in zip(pids, fates, strict=True) if fate != "dies"]
        troubles = threading.Thread(target=trouble, args=(rng, staying, tmp_path))
        troubles.start()
        try:
            dying = [index for index, fate in enumerate(fates) if fate == "dies"]
            ends = ranks.run(lambda: live(seed, pids.index(os.getpid()), fates, tmp_path), dying=dying)
        finally:
            troubles.join()
        assert [end for end in ends if end] == [ends[KEEPER]] * len(staying)
        ranks.run(gc.collect)
        ranks.run(let_go_of_everything)
        ranks.run(rpcdist.shutdown)
