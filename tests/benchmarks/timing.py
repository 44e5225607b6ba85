"""How every library is timed and checked, in the process of one rank."""

import json
import os
import statistics
import sys
import time
from functools import cache

import numpy as np

from tests.benchmarks.cases import CASES

_PERIOD = 1021


def add(a, b):
    return a + b


async def add_later(a, b):
    return a + b


class Adder:
    def add(self, a, b):
        return a + b


def ends(array):
    return len(array), float(array[1]), float(array[-1])


def pattern(nbytes, rank=0):
    """float32 values that differ by place and by rank, and whose sums are exact."""
    return np.resize(np.arange(_PERIOD, dtype=np.float32) * (rank + 1), nbytes // 4)


@cache
def kept_array(nbytes):
    return pattern(nbytes)


@cache
def kept_tensor(nbytes):
    import torch

    return torch.from_numpy(pattern(nbytes))


def median_seconds(case, action):
    for _ in range(max(1, case.repeats // 5)):
        action()
    times = []
    for _ in range(case.repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times) / case.calls


def time_call(case, call, expected):
    def checked():
        result = call()
        assert result == expected, result

    return median_seconds(case, checked)


async def time_awaited(case, call, expected):
    times = []
    for _ in range(case.repeats + case.repeats // 5):
        began = time.perf_counter()
        result = await call()
        assert result == expected, result
        times.append(time.perf_counter() - began)
    return statistics.median(times[-case.repeats :])


def time_collective(case, library, rank):
    """`library` has `barrier()`, and for each collective a method that takes arrays and returns the action."""
    if case.work == "all_gatherv":
        mine, out = pattern(case.nbytes // case.ranks, rank), np.empty(case.nbytes // 4, np.float32)
        action = library.all_gatherv(mine, out)
    else:
        out = np.empty(case.nbytes // 4, np.float32)
        action = getattr(library, case.work)(out)
    out[:] = 0  # so that repeated sums stay finite
    library.barrier()
    # A broadcast's root can run ahead, so large ones are timed up to a barrier, which is small beside them.
    seconds = median_seconds(case, (lambda: (action(), library.barrier())) if case.nbytes >= 1 << 20 else action)
    out[:] = pattern(case.nbytes, rank)
    action()
    if case.work == "all_gatherv":
        for source, part in enumerate(np.split(out, case.ranks)):
            assert np.array_equal(part, pattern(part.nbytes, source))
    else:
        factor = sum(range(1, case.ranks + 1)) if case.work == "all_reduce" else 1
        assert np.array_equal(out, pattern(case.nbytes, factor - 1))
    return seconds


def assigned():
    """The cases that this process was started for."""
    return [CASES[int(index)] for index in sys.argv[1:]]


def rank():
    return int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])


def report(case, seconds):
    if rank() == 0:
        print("RESULT", json.dumps([CASES.index(case), seconds]), flush=True)
