import asyncio
import math
import os
import pickle
import signal
import time

import pytest

import rpcdist
from rpcdist._runtime import promise
from rpcdist.testing import Ranks

MIB = 1 << 20


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


def test_each_operation(ranks):
    def use():
        store = rpcdist.store()
        store.set("op/é", "ü")
        store.set("op/empty", b"")
        assert (store.get("op/é"), store.get("op/empty", timeout=0)) == ("ü".encode(), b"")
        assert [store.add("op/n", n) for n in (5, -7, 0)] == [5, -2, -2]
        assert store.get("op/n", timeout=1e300) == b"-2"
        assert not store.compare_set("op/absent", b"", "x")
        assert not store.compare_set("op/empty", None, "x")
        assert store.compare_set("op/empty", "", "x")
        assert store.keys("op/") == ["op/empty", "op/n", "op/é"]
        assert [store.delete("op/n"), store.delete("op/n")] == [True, False]
        store.wait([])
        store.wait(key for key in ["op/empty", "op/é"])
        big = os.urandom(MIB)
        store.set("op/big", big)
        assert store.compare_set("op/big", big, big[::-1])
        assert store.get("op/big") == big[::-1]

    ranks.run(use, on=[1])


def test_changes_are_atomic(ranks):
    def race():
        store = rpcdist.store()
        won = store.compare_set("winner", None, str(rpcdist.world().rank))
        return won, rpcdist.wait_all([store.aio.add("count", 1) for _ in range(600)])

    (won0, counts0), (won1, counts1) = ranks.run(race)
    assert won0 != won1
    assert sorted(counts0 + counts1) == list(range(1, 1201))


def test_waiting_for_anothers_keys(ranks):
    async def meet():
        store, rank = rpcdist.store().aio, rpcdist.world().rank
        theirs, both = store.get(f"from{1 - rank}", math.inf), store.wait(["from0", "from1"])
        assert store.get("never").cancel()
        await rpcdist.world().aio.barrier()
        await store.set(f"from{rank}", f"hello {rank}")
        await both
        return await theirs

    assert ranks.run(lambda: asyncio.run(meet())) == [b"hello 1", b"hello 0"]


def test_mistakes_change_nothing(ranks):
    def err():
        store = rpcdist.store()
        store.set("text", "abc")
        store.set("most", str(2**63 - 1))
        for error, words, mistake in [
            (rpcdist.RpcTimeoutError, "set 'none' in", lambda: store.get("none", timeout=0)),
            (rpcdist.RpcTimeoutError, "set 'none' in", lambda: store.wait(["text", "none"], timeout=0.05)),
            (rpcdist.RpcdistError, "not a whole number", lambda: store.add("text", 1)),
            (rpcdist.RpcdistError, "64 bits", lambda: store.add("most", 1)),
            (ValueError, "64 bits", lambda: store.add("most", 2**63)),
            (TypeError, "integer", lambda: store.add("most", 0.5)),
            (rpcdist.PayloadTooLargeError, str(MIB), lambda: store.set("text", bytes(MIB + 1))),
            (rpcdist.PayloadTooLargeError, "in parts", lambda: store.wait(["k" * 1000] * 5000)),
            (TypeError, "encode it first", lambda: store.set("text", 3)),
            (TypeError, "is a str", lambda: store.get(b"text")),
            (ValueError, "1024", lambda: store.get("é" * 513)),
            (TypeError, "rpcdist.store", lambda: pickle.dumps(store)),
        ]:
            with pytest.raises(error, match=words):
                mistake()
        assert (store.get("text"), int(store.get("most"))) == (b"abc", 2**63 - 1)

    ranks.run(err, on=[1])


def test_a_coroutine_handler_is_told_to_await(ranks):
    async def handler():
        rpcdist.store().keys()

    def call():
        with pytest.raises(rpcdist.RpcdistError, match=r"await store\.aio\.keys"):
            rpcdist.rpc_sync(0, handler)

    ranks.run(call, on=[1])


def test_it_is_gone_with_rank_0():
    def lose():
        store, world = rpcdist.store(), rpcdist.world()
        store.set("key", "value")
        waiting = store.aio.get("never", math.inf)
        world.barrier()
        if world.rank == 0:
            store.get("ready")
            os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(60)
        promise.mark_retrieved(store.aio.set("ready", ""))
        with pytest.raises(rpcdist.WorkerLostError, match=r"rank 0.*store"):
            waiting.wait()
        assert world.shrink().all_reduce(1) == 1
        with pytest.raises(rpcdist.WorkerLostError, match="store"):
            store.get("key")
        rpcdist.shutdown()
        with pytest.raises(rpcdist.RpcdistError, match="no longer in the job"):
            store.keys()

    with Ranks(2) as ranks:
        ranks.run(lose, dying=[0])


def test_at_a_daemon_each_run_has_its_own_until_the_daemon_goes(cluster, threads):
    daemon, address = cluster.daemon()
    first, other = (threads.start(1, {"RPCDIST_COORDINATOR": address, "RPCDIST_JOB": job})[0] for job in "ab")
    first.session.store.set("key", "value").wait()
    assert other.session.store.keys("").wait() == []
    threads.shut_down(first)
    (again,) = threads.start(1, {"RPCDIST_COORDINATOR": address, "RPCDIST_JOB": "a"})
    assert again.session.store.keys("").wait() == []
    waiting = again.session.store.get("key", math.inf)
    daemon.terminate()
    with pytest.raises(rpcdist.RpcdistError, match="store is gone"):
        waiting.wait()
