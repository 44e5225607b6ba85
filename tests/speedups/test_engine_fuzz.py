"""An engine whose peer writes anything: it may fail or decline, but stays inside its own and its result's memory.

The peer's bytes start as those of a real engine, so that the damage gets past the first check. `make test-sanitized`
runs this with the sanitizers.
"""

import contextlib
import mmap
import os
import socket
import time
from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpcdist._collectives.engines import _FUNCTIONS
from rpcdist._speedups import load
from rpcdist.testing import requires

pytestmark = requires("speedups")

PART_BYTES = 128
PAGE = 4096
SLOTS = [PAGE // 2 + index * PAGE for index in (2, 3)]  # member 1's two, on a board of two members
GUARD = 0x55


class Failed(Exception):
    pass


def fail(index, error_number):
    raise Failed


def new_engine(me):
    return load().Engine(
        size=2, me=me, shared_bytes=PART_BYTES, split_bytes=PART_BYTES, max_part_bytes=2**62, max_result_bytes=2**20,
        may_spin=False, functions=_FUNCTIONS, fail=fail, traffic=array("q", [0, 0]),
    )  # fmt: skip


def arguments_of(name, x, out):
    """`out` has room for two of `x`, or is None."""

    def rows(count):
        return None if out is None else out[:count]

    return {
        **dict.fromkeys(("barrier", "agree", "regroup"), ()),
        "broadcast": (x, 1, rows(len(x))),
        "gather": (x, 0),
        "all_gather": ({"rows": len(x)} if out is None else x,),
        "scatter": ([x, x], 1, rows(len(x))),
        "all_to_all": ([1, "two"] if out is None else [x, x],),
        "gatherv": (x, 0, out),
        "all_gatherv": (x, out),
        "scatterv": (x, None, 1, rows(len(x) // 2)),
        "all_to_allv": (x, None, rows(len(x))),
        "reduce": (x, "sum", 0, rows(len(x))),
        "reduce_scatter": (x, "sum", None, rows(len(x) // 2)),
    }.get(name, (x, "sum", rows(len(x))))


def run(engine, function, rows, has_out, seconds):
    """Return whether the collective gave a result."""
    memory = np.full((2 * rows + 2, 3), GUARD, np.int32)
    arguments = arguments_of(function.__name__, np.ones((rows, 3), np.int32), memory[1:-1] if has_out else None)
    call = engine.begin(function, *arguments)
    assert call
    try:
        if is_done := call.run(time.monotonic() + seconds):
            with contextlib.suppress(Exception):  # a damaged pickle may raise anything
                call.result()
    except Failed:
        is_done = False
    assert (memory[[0, -1]] == GUARD).all()
    return is_done


def damaged(original, changes):
    result = bytearray(original)
    for place, value in changes:
        start = place % len(result) // len(value) * len(value)
        result[start : start + len(value)] = value
    return bytes(result[: len(original)])


def over_mesh(function, rows, has_out, changes):
    with contextlib.ExitStack() as stack:
        engines, ends = [new_engine(0), new_engine(1)], []
        for me, engine in enumerate(engines):
            near, far = map(stack.enter_context, socket.socketpair())
            engine.open_mesh([-1 if member == me else near.fileno() for member in range(2)])
            stack.callback(engine.close)
            ends.append(far)
        run(engines[1], function, rows, has_out, 0)
        ends[0].sendall(damaged(ends[1].recv(PAGE), changes) + bytes(PAGE))
        ends[0].shutdown(socket.SHUT_WR)
        return run(engines[0], function, rows, has_out, 10)


def over_board(function, rows, has_out, changes):
    with contextlib.ExitStack() as stack:
        descriptor = os.memfd_create("board", os.MFD_ALLOW_SEALING)
        stack.callback(os.close, descriptor)
        engines = [new_engine(0), new_engine(1)]
        for me, engine in enumerate(engines):
            engine.open_board(descriptor, me == 0)
            stack.callback(engine.close)
        board = stack.enter_context(mmap.mmap(descriptor, 0))
        run(engines[1], function, rows, has_out, 0)
        header = slice(SLOTS[1] + 8, SLOTS[1] + 2 * PART_BYTES)
        board[header] = damaged(board[header], changes)
        board[SLOTS[0] : SLOTS[0] + 8] = array("q", [2]).tobytes()  # it has published the next round too
        return run(engines[0], function, rows, has_out, 0.01)


LENGTHS = st.sampled_from([-(2**63), -1, 0, 1, 2, 11, PART_BYTES + 1, 2**31, 2**32, 2**61, 2**63 - 1])
VALUES = (
    LENGTHS.map(lambda n: array("q", [n]).tobytes())
    | st.integers(0, 20).map(lambda n: bytes([n]))
    | st.binary(min_size=1, max_size=1)
)


@pytest.mark.parametrize("over", [over_board, over_mesh])
def test_an_undamaged_peer_is_accepted(over):
    assert all(over(function, 4, has_out, []) for function in _FUNCTIONS for has_out in (False, True))


@pytest.mark.parametrize("over", [over_board, over_mesh])
@settings(max_examples=400)
@given(
    function=st.sampled_from(_FUNCTIONS),
    rows=st.sampled_from([0, 4, 20, 100]),
    has_out=st.booleans(),
    changes=st.lists(st.tuples(st.integers(0, 255), VALUES), min_size=1, max_size=4),
)
def test_a_damaged_peer_cannot_make_it_stray(over, function, rows, has_out, changes):
    over(function, rows, has_out, changes)


def test_a_board_must_be_sealed_and_of_the_right_size():
    for flags, nbytes in ((0, 5 * PAGE), (os.MFD_ALLOW_SEALING, PAGE)):
        descriptor = os.memfd_create("board", flags)
        os.ftruncate(descriptor, nbytes)
        with pytest.raises(OSError, match="Invalid argument"):
            new_engine(1).open_board(descriptor, False)
        os.close(descriptor)
