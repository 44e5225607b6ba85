"""Chooses how the data of a collective travels. Add a new algorithm here.

`is_eager` is a sender's own choice, which it makes before the argument check. The other choices come after it, and
may depend only on what every member knows, since all must choose alike.
"""

from collections.abc import Callable, Iterable
from functools import partial

from rpcdist._collectives.algorithms import exchange
from rpcdist._collectives.algorithms.direct_reduce import DirectReduce
from rpcdist._collectives.algorithms.eager_reduce import eager_reduce
from rpcdist._collectives.algorithms.partition import ReducePlan
from rpcdist._collectives.comm.collective import Collective


def is_eager(coll: Collective, nbytes: int) -> bool:
    """Return whether this much data goes inside the argument check, and so needs no round of its own."""
    return nbytes <= coll.comm.eager_bytes


def for_reduction(coll: Collective, plan: ReducePlan) -> Callable[[], Exception | None]:
    """Return the algorithm. It returns the error of a user's op, so that the members stay in step."""
    if is_eager(coll, plan.nbytes):
        return partial(eager_reduce, coll, plan)
    _choose_zero_copy(coll, [plan.nbytes])
    return DirectReduce(coll, plan).run


def for_data_movement(
    coll: Collective, streamed_bytes: Iterable[int], broadcast_root: int | None = None
) -> Callable[[exchange.Views, exchange.Views], None]:
    """Return the algorithm for what is not eager, of which each member sends its item of `streamed_bytes`."""
    _choose_zero_copy(coll, streamed_bytes)
    return partial(exchange.direct, coll) if broadcast_root is None else partial(exchange.chain, coll, broadcast_root)


def _choose_zero_copy(coll: Collective, sizes: Iterable[int]) -> None:
    if (threshold := coll.comm.transport.zero_copy_from) is not None:
        coll.zero_copy = max(sizes, default=0) >= threshold
