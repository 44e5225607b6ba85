"""Members that disagree, pass bad arguments, time out or cancel. The last rank is the one at fault."""

import concurrent.futures
import contextlib
import random
import sys
import threading

import numpy as np
import pytest

import rpcdist
from rpcdist import CollectiveMismatchError, GroupBrokenError, RpcTimeoutError
from tests.collectives.support import CHUNK, assert_same, assert_works, data, fold


def mismatches(g):
    odd = g.rank == g.size - 1
    for n in (4, 4 * CHUNK):
        x = data(g.rank, n, np.float32)
        for usual, unusual, words in [
            (lambda: g.all_reduce(x), lambda: g.barrier(), ("all_reduce(", "barrier(")),
            (lambda: g.scan(x), lambda: g.exscan(x), ("scan(", "exscan(")),
            (lambda: g.all_reduce(x), lambda: g.all_reduce(x, "max"), ("op=sum", "op=max")),
            (lambda: g.broadcast(x), lambda: g.broadcast(x, 1), ("root=0", "root=1")),
            (lambda: g.reduce(x), lambda: g.reduce(x, root=1), ("root=0", "root=1")),
            (lambda: g.all_reduce(x), lambda: g.all_reduce(x.view(np.int32)), ("float32", "int32")),
            (lambda: g.all_reduce(x), lambda: g.all_reduce(x.reshape(2, -1)), (f"({n},)", f"(2, {n // 2})")),
            (lambda: g.all_reduce(x), lambda: g.all_reduce(x[:1]), (f"({n},)", "(1,)")),
            (lambda: g.gatherv(x), lambda: g.gatherv(x.view(np.int32)), ("float32", "int32")),
            (lambda: g.all_gatherv(x), lambda: g.all_gatherv(x.reshape(-1, 2)), ("shape=()", "shape=(2,)")),
            (
                lambda: g.reduce_scatter(x),
                lambda: g.reduce_scatter(x, counts=[n] + [0] * (g.size - 1)),
                ("counts=", f"counts=({n}, 0"),
            ),
            (
                lambda: g.subgroup(range(g.size)),
                lambda: g.subgroup(reversed(range(g.size))),
                ("ranks=(0, 1", "1, 0)"),
            ),
        ]:
            with pytest.raises(CollectiveMismatchError, match=f"(?s)worker0.*worker{g.size - 1}") as caught:
                (unusual if odd else usual)()
            passed = caught.value.passed
            assert list(passed) == list(range(g.size))
            assert words[0] in passed[0] and words[1] in passed[g.size - 1]
            assert g.all_gather(g.rank) == list(range(g.size))
    assert_works(g)


def bad_arguments(g):
    last = g.size - 1

    def pick(bad, good=None):
        return bad if g.rank == last else good

    for n in (g.size, g.size * CHUNK):
        x = data(g.rank, n, np.float32)
        longer = np.zeros(n + 1, np.float32)
        cases = [
            (lambda: g.all_reduce(x, out=pick(longer)), "of shape"),
            (lambda: g.all_reduce(x, out=pick(np.zeros(n))), "out is float64"),
            (lambda: g.all_reduce(x, out=pick(np.frombuffer(x.tobytes(), x.dtype))), "read-only"),
            (lambda: g.all_reduce(x, out=pick([0.0] * n)), "out must be an array"),
            (lambda: g.all_reduce(pick("text", x)), "x must be an array"),
            (lambda: g.all_reduce(pick(x.astype(object), x)), "Python objects"),
            (lambda: g.all_reduce(pick(np.ma.masked_less(x, 0), x)), "MaskedArray"),
            (lambda: g.all_reduce(pick(2**64, 1), "mean"), "OverflowError"),
            (lambda: g.all_reduce(x, pick("median", "sum")), "op must be one of"),
            (lambda: g.all_reduce(x, timeout=pick("soon")), "soon"),
            (lambda: g.all_reduce(x, progress=pick("bar")), "progress must be"),
            (lambda: g.broadcast(x, out=pick(longer)), "of shape"),
            (lambda: g.broadcast([x], out=pick(x.copy())), "another kind of object"),
            (lambda: g.broadcast(x, pick(g.size, 0)), "is not in the group"),
            (lambda: g.broadcast(x, pick(0.0, 0)), "root must be an integer"),
            (lambda: g.all_gather(pick(threading.Lock(), x)), "pickle"),
            (lambda: g.scatter([x] * (g.size + 1), last), f"{g.size + 1} objects for {g.size} ranks"),
            (lambda: g.all_to_all(pick(None, [x] * g.size)), "parts must be a list"),
            (lambda: g.all_gatherv(x, out=pick(longer)), "of shape"),
            (lambda: g.scatterv(x, [n + 1] * g.size, last), "add up to"),
            (lambda: g.all_to_allv(x, pick([n] * (g.size + 1))), "entries for"),
            (lambda: g.reduce_scatter(x, counts=pick([n / g.size] * g.size)), "must be an integer"),
            (lambda: g.split(pick(1.5, 0)), "color must be"),
            (lambda: g.shrink(timeout=pick("soon")), "soon"),
            (lambda: g.shrink(progress=pick("bar")), "progress must be"),
        ]
        if g.size > 1:
            cases += [
                (lambda: g.all_reduce(longer[1:], out=pick(longer[:-1])), "overlaps"),
                (lambda: g.all_to_allv(x, pick([n + 1, -1] + [0] * (g.size - 2))), "0 or more"),
                (lambda: g.all_reduce(pick(2**63, np.int64(1))), "OverflowError"),
                (lambda: g.scan(pick(-(2**63) - 1, 1), out=pick(None, np.array(0))), "OverflowError"),
            ]
        for call, text in cases:
            with pytest.raises(CollectiveMismatchError, match=f"worker{last}.*{text}"):
                call()
            assert g.all_gather(g.rank) == list(range(g.size))
        if g.size > 1:
            an_op_that_fails_on_one_member(g, x)
    assert_works(g)


def an_op_that_fails_on_one_member(g, x):
    """The algorithm decides which members run an op, so it fails on the last of those."""
    calls = []
    g.all_reduce(x, lambda a, b: calls.append(1) or a)
    odd = max(rank for rank, count in enumerate(g.all_gather(len(calls))) if count)
    for op, text in [
        (lambda a, b: 1 // 0 if g.rank == odd else a + b, "ZeroDivisionError"),
        (lambda a, b: np.zeros(len(a) + 1, a.dtype) if g.rank == odd else a, "element by element"),
    ]:
        with pytest.raises(CollectiveMismatchError, match=f"worker{odd}.*{text}"):
            g.all_reduce(x, op)
        assert g.all_gather(g.rank) == list(range(g.size))


@contextlib.contextmanager
def without_ml_dtypes(is_lacking):
    with pytest.MonkeyPatch.context() as patch:
        if is_lacking:
            patch.setitem(sys.modules, "ml_dtypes", None)
        yield


def a_dtype_that_one_member_lacks(g):
    """The others hear of it only if they have bytes left to send."""
    from ml_dtypes import bfloat16

    last = g.size - 1
    small, large = data(0, g.size, bfloat16), data(0, g.size * 20 * CHUNK, bfloat16)
    for call in (g.broadcast, g.scatterv, lambda x: g.scatter(np.split(x, g.size))):
        with without_ml_dtypes(g.rank == last):
            with pytest.raises(CollectiveMismatchError, match=f"worker{last}.*ml_dtypes"):
                call(large)
            with pytest.raises(ImportError) if g.rank == last else contextlib.nullcontext():
                call(small)
        assert_works(g)
    with g.intergroup([last], range(last)) as across:
        for x, op, all_hear in ((large, "max", True), (small, np.maximum, True), (small, "max", False)):
            if all_hear:
                raises = pytest.raises(CollectiveMismatchError, match=f"worker{last}.*ml_dtypes")
            else:
                raises = pytest.raises(ImportError) if g.rank == last else contextlib.nullcontext()
            with without_ml_dtypes(g.rank == last), raises:
                across.reduce(None if g.rank == last else x, op, last)
            across.barrier()


def assert_broken_until_repaired(group):
    for call in (group.barrier, lambda: group.aio.all_reduce(1).wait()):
        with pytest.raises(GroupBrokenError, match="shrink"):
            call()
    assert "broken" in repr(group)
    assert group.sendrecv(group.rank, (group.rank + 1) % group.size, (group.rank - 1) % group.size) == (
        (group.rank - 1) % group.size
    )
    assert group.shrink() is group
    assert_works(group)


def timeouts_and_cancellations(g):
    """Rank 0 stays away, so the others are still waiting when the last rank gives up."""
    x = data(g.rank, 9 * CHUNK, np.float32)

    def time_out(group):
        with pytest.raises(RpcTimeoutError, match="all_reduce did not finish"):
            group.all_reduce(x, timeout=0.05)

    def time_out_in_the_queue(group):
        first = group.aio.all_reduce(x)
        with pytest.raises(RpcTimeoutError):
            group.barrier(timeout=0.05)
        with pytest.raises(GroupBrokenError):
            first.wait()

    def cancel(group):
        future = group.aio.all_reduce(x)
        assert future.cancel()
        with pytest.raises(concurrent.futures.CancelledError):
            future.wait()

    with g.split(0) as group:
        for give_up in (time_out, time_out_in_the_queue, cancel):
            g.barrier()
            if g.rank == g.size - 1:
                give_up(group)
                g.send("gave up", 0)
            elif g.rank == 0:
                # This message follows the REVOKE, which a barrier can overtake. Until the REVOKE is here, a barrier
                # on `group` would meet the last rank's all_reduce, and raise a mismatch.
                g.recv(g.size - 1)
            else:
                for future in (group.aio.all_reduce(x), group.aio.barrier()):
                    with pytest.raises(GroupBrokenError, match=f"worker{g.size - 1}"):
                        future.wait()
            g.barrier()
            assert_broken_until_repaired(group)


def an_interruption_in_mid_transfer_leaves_no_stale_bytes(g):
    def interrupt(done, total):
        if g.rank == g.size - 1 and done > 3 * CHUNK:
            raise KeyboardInterrupt

    with g.split(0) as group:
        with pytest.raises(KeyboardInterrupt if g.rank == g.size - 1 else GroupBrokenError):
            group.all_reduce(data(g.rank, 100 * CHUNK, np.float32), progress=interrupt)
        assert_broken_until_repaired(group)
        assert_same(group.broadcast(data(g.rank, 9 * CHUNK)), data(0, 9 * CHUNK))
    assert_works(rpcdist.world())


def giving_up_at_any_moment_never_gives_wrong_data(g):
    """Whatever the timing, an operation is right or raises, and `shrink` makes the group work again."""
    luck = random.Random(g.rank)

    def attempt(group, name, x):
        if luck.random() < 0.7:
            return getattr(group, name)(x, timeout=luck.choice([None, luck.random() / 200]))
        future = getattr(group.aio, name)(x)
        with contextlib.suppress(RpcTimeoutError):
            return future.wait(luck.random() / 200)
        future.cancel()
        return future.wait()

    with g.split(0) as group:
        for step in range(16):
            length = 1 + (0, 1, 2, 20)[step % 4] * CHUNK
            inputs = [data([step, rank], length, np.float32) for rank in range(g.size)]
            cases = [("all_reduce", fold("sum", inputs)), ("broadcast", inputs[0]), ("all_gather", inputs)]
            with contextlib.suppress(GroupBrokenError, RpcTimeoutError, concurrent.futures.CancelledError):
                for name, expected in random.Random(step).sample(cases, 3):
                    x = inputs[g.rank].copy()
                    try:
                        assert_same(attempt(group, name, x), expected)
                    finally:
                        x[:] = 0  # it is the user's again, however the operation ended
            assert group.shrink() is group
            assert_same(group.all_reduce(inputs[g.rank]), cases[0][1])


def a_cancellation_spares_what_its_member_had_finished(g):
    def linger(done, total):
        if g.rank == g.size - 1 and not done:
            g.recv(0)

    with g.split(0) as group:
        assert_same(group.broadcast(data(g.rank, CHUNK + 1), progress=linger), data(0, CHUNK + 1))
        if g.rank == 0:
            assert group.aio.barrier().cancel()
            g.send("cancelled", g.size - 1)
        g.barrier()
