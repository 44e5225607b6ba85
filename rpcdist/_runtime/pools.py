"""The process's shared thread pools. They are kept apart, so that users' code cannot starve the library's work."""

import os
import time

from rpcdist._runtime.thread_pool import ThreadPool

# Never runs users' code: it dials peers, fetches large replies and helps with copies.
transfer_pool = ThreadPool("rpcdist-transfer")

# Runs the collectives and receives that no user thread drives. They call users' code only as part of the operation.
operation_pool = ThreadPool("rpcdist-operation")

# Runs users' callbacks and the finalizers of their values. Futures outside any job need it too.
callback_pool = ThreadPool("rpcdist-callback")

_POOLS = (transfer_pool, operation_pool, callback_pool)  # a task in one pool may start tasks in the later ones

for _pool in _POOLS:
    os.register_at_fork(after_in_child=_pool.reset)


def drain_pools(seconds: float) -> None:
    """End each thread once it has no task, and wait up to `seconds` for that. The pools stay usable."""
    deadline = time.monotonic() + seconds
    for pool in _POOLS:
        pool.drain(deadline - time.monotonic())
