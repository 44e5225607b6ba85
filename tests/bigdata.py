"""For tests that move a lot: a pattern that needs little memory to write and check, and a limit on peak memory."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

PERIOD = 1_000_003  # a prime, so that bytes misplaced by a chunk, by 2**31 or by 2**32 do not match


@functools.lru_cache(maxsize=2)
def _one_period(seed: int) -> np.ndarray:
    return np.frombuffer(np.random.default_rng(seed).bytes(PERIOD), np.uint8)


def _slices(array: np.ndarray, seed: int, offset: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each slice's start in the array, the slice, and what belongs in it."""
    assert array.dtype == np.uint8 and array.ndim == 1, "the pattern is for flat uint8 arrays"
    start = 0
    while start < len(array):
        expected = _one_period(seed)[(offset + start) % PERIOD :][: len(array) - start]
        yield start, array[start : start + len(expected)], expected
        start += len(expected)


def fill(array: np.ndarray, seed: int = 0, offset: int = 0) -> np.ndarray:
    """Write the pattern, from its position `offset` on, and return the array."""
    for _, part, expected in _slices(array, seed, offset):
        part[:] = expected
    return array


def check(array: np.ndarray, seed: int = 0, offset: int = 0) -> None:
    """Assert that every byte is what `fill` would have written. The length is the caller's to check."""
    for start, part, expected in _slices(array, seed, offset):
        if not np.array_equal(part, expected):
            at = int(np.argmax(part != expected))
            raise AssertionError(f"byte {start + at:,} of {len(array):,} is {part[at]}, not {expected[at]}")


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def reset_peak_memory() -> int:
    """Start a new peak, and return this process's resident bytes."""
    Path("/proc/self/clear_refs").write_text("5")
    return _status_bytes("VmRSS")


def peak_memory() -> int:
    """The most resident bytes since `reset_peak_memory`."""
    return _status_bytes("VmHWM")


@contextlib.contextmanager
def extra_memory_at_most(nbytes: int) -> Iterator[None]:
    """Assert that this process's resident memory never rises by more than `nbytes` inside the block.

    What is allocated or first written inside it counts, results too.
    """
    before = reset_peak_memory()
    yield
    extra = peak_memory() - before
    assert extra <= nbytes, f"resident memory rose by {extra / 2**20:,.0f} MiB, past {nbytes / 2**20:,.0f} MiB"
