"""Each work as rpcdist does it and as mpi4py does, on the same memory, and what its result must be."""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from mpi4py import MPI

COMM = MPI.COMM_WORLD
RANK, SIZE = COMM.rank, COMM.size
OPS = {"sum": (np.add, MPI.SUM), "min": (np.minimum, MPI.MIN), "max": (np.maximum, MPI.MAX)}

_PERIOD = 1021  # inputs repeat after this many elements, so that large ones are quick to make and to check


class Way(NamedTuple):
    """One library's way to do a cell."""

    act: Callable[[], Any]
    is_right: Callable[[], bool]  # gives every rank new inputs, acts once, and compares


def ways(cell, group):
    """Return rpcdist's way and MPI's."""
    if not cell.nbytes:
        *actions, expected = _object_work(cell.work, group)
        return [Way(act, lambda act=act: act() == expected) for act in actions]
    name = cell.dtype.removeprefix("torch.")
    dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    # MPI has no 16-bit floats, so it gets as many bytes of float32, which is less work.
    dtype_of_mpi = np.dtype(np.float32) if name.endswith("float16") else dtype
    memory = [np.full(max(cell.nbytes, 16), 0, np.uint8) for _ in range(2)]  # zeros, so that repeated sums stay finite
    return [_array_way(cell, group, memory, dtype, 0), _array_way(cell, group, memory, dtype_of_mpi, 1)]


def _object_work(work, g):
    """Return rpcdist's action, MPI's, and their result."""
    dicts = [{"rank": rank, "step": 1000, "loss": 0.25, "phase": "train"} for rank in range(SIZE)]
    mine, partner = dicts[RANK], RANK ^ 1
    match work:
        case "barrier":
            return lambda: g.barrier(), lambda: COMM.Barrier(), None
        case "all_gather_dict":
            return lambda: g.all_gather(mine), lambda: COMM.allgather(mine), dicts
        case "broadcast_dict":
            return lambda: g.broadcast(mine), lambda: COMM.bcast(mine), dicts[0]
        case "all_reduce_number":
            return lambda: g.all_reduce(RANK + 0.5), lambda: COMM.allreduce(RANK + 0.5), SIZE**2 / 2
        case "send_recv_dict" if partner == SIZE:
            return bool, bool, False
        case "send_recv_dict" if RANK % 2:
            return lambda: g.send(g.recv(partner), partner), lambda: COMM.send(COMM.recv(None, partner), partner), None
        case "send_recv_dict":
            return (
                lambda: (g.send(mine, partner), g.recv(partner)),
                lambda: (COMM.send(mine, partner), COMM.recv(None, partner)),
                (None, mine),
            )


def _array_way(cell, g, memory, dtype, library):
    """`library` is 0 for rpcdist and 1 for MPI."""
    work, op, (combine, mpi_op) = cell.work, cell.op, OPS[cell.op]
    n = max(1, cell.nbytes // dtype.itemsize)
    counts = [n // SIZE + (rank < n % SIZE) for rank in range(SIZE)]
    starts = [0, *accumulate(counts)]
    everyone, start, share = range(SIZE), starts[RANK], counts[RANK]
    after, before, partner = (RANK + 1) % SIZE, (RANK - 1) % SIZE, RANK ^ 1

    # The result is a row of pieces: the ranks whose inputs are combined, the first element, and how many.
    pieces = {
        "broadcast": [([0], 0, n)],
        "all_gatherv": [([rank], 0, counts[rank]) for rank in everyone],
        "gatherv": [([rank], 0, counts[rank]) for rank in everyone if RANK == 0],
        "scatterv": [([0], start, share)],
        "reduce": [(everyone, 0, n)] * (RANK == 0),
        "scan": [(range(RANK + 1), 0, n)],
        "reduce_scatter": [(everyone, start, share)],
        "all_to_allv": [([rank], start, share) for rank in everyone],
        "sendrecv": [([before], 0, n)],
        "send_recv": [([partner], 0, n)] * (partner < SIZE),
    }.get(work, [(everyone, 0, n)])
    length = sum(count for _, _, count in pieces)
    source = memory[0][: (share if work.endswith("gatherv") else n) * dtype.itemsize].view(dtype)
    if work in ("all_reduce_in_place", "broadcast"):
        target = source
    elif length * dtype.itemsize > len(memory[1]):  # all_to_allv, on a rank whose share is rounded up
        target = np.zeros(length, dtype)
    else:
        target = memory[1][: length * dtype.itemsize].view(dtype)
    x, out = source, target
    if cell.dtype.startswith("torch.") and not library:
        x = _tensor(source)
        out = x if target is source else _tensor(target)
    sent, received, gathered = (x, counts), (out, [share] * SIZE), (out, counts)

    def new_from_mpi():
        result = np.empty_like(x)
        COMM.Allreduce(x, result, mpi_op)
        return result

    if partner == SIZE:
        there_and_back = bool, bool
    elif RANK % 2:
        there_and_back = (
            lambda: (g.recv(partner, out=out), g.send(x, partner)),
            lambda: (COMM.Recv(out, partner), COMM.Send(x, partner)),
        )
    else:
        there_and_back = (
            lambda: (g.send(x, partner), g.recv(partner, out=out)),
            lambda: (COMM.Send(x, partner), COMM.Recv(out, partner)),
        )
    in_place = MPI.IN_PLACE
    act = {
        "all_reduce_in_place": (lambda: g.all_reduce(x, op, out=x), lambda: COMM.Allreduce(in_place, x, mpi_op)),
        "all_reduce": (lambda: g.all_reduce(x, op, out=out), lambda: COMM.Allreduce(x, out, mpi_op)),
        "all_reduce_new": (lambda: g.all_reduce(x, op), new_from_mpi),
        "reduce": (lambda: g.reduce(x, op, out=out), lambda: COMM.Reduce(x, out, mpi_op)),
        "scan": (lambda: g.scan(x, op, out=out), lambda: COMM.Scan(x, out, mpi_op)),
        "reduce_scatter": (
            lambda: g.reduce_scatter(x, op, out=out),
            lambda: COMM.Reduce_scatter(x, out, counts, mpi_op),
        ),
        "broadcast": (lambda: g.broadcast(x, out=x), lambda: COMM.Bcast(x)),
        "all_gatherv": (lambda: g.all_gatherv(x, out=out), lambda: COMM.Allgatherv(x, gathered)),
        "gatherv": (lambda: g.gatherv(x, out=out), lambda: COMM.Gatherv(x, gathered)),
        "scatterv": (lambda: g.scatterv(x, counts, out=out), lambda: COMM.Scatterv(sent, out)),
        "all_to_allv": (lambda: g.all_to_allv(x, counts, out=out), lambda: COMM.Alltoallv(sent, received)),
        "sendrecv": (lambda: g.sendrecv(x, after, before, out=out), lambda: COMM.Sendrecv(x, after, 0, out, before)),
        "send_recv": there_and_back,
    }[work][library]

    def is_right():
        # Small whole numbers, so that every order of summing gives the same answer.
        periods = np.random.default_rng([library, n]).integers(0, 16, (SIZE, _PERIOD))
        target[:] = 127
        for part, values in _repeating(source, periods[RANK]):
            part[:] = values
        returned = act()
        found = _array(returned, dtype) if work == "all_reduce_new" else target
        ends = accumulate(count for _, _, count in pieces)
        return len(found) == length and all(
            (part == values).all()
            for (ranks, first, count), end in zip(pieces, ends, strict=True)
            for part, values in _repeating(found[end - count : end], np.roll(reduce(combine, periods[ranks]), -first))
        )

    return Way(act, is_right)


def _repeating(array, period):
    """Return two views that cover `array`, each with the values that it has if `period` repeats from the start."""
    whole, period = len(array) - len(array) % _PERIOD, period.astype(array.dtype)
    return (array[:whole].reshape(-1, _PERIOD), period), (array[whole:], period[: len(array) - whole])


def _tensor(array):
    import torch

    dtype = getattr(torch, array.dtype.name)
    return torch.frombuffer(array.view(np.uint8), dtype=dtype) if len(array) else torch.empty(0, dtype=dtype)


def _array(result, dtype):
    if isinstance(result, np.ndarray):
        return result
    import torch

    return result.view(torch.uint8).numpy().view(dtype)
