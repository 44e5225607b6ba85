"""What the operations need for tensors on a GPU: an `out` in host memory."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from rpcdist._collectives.algorithms import data_movement, reduce
from rpcdist._collectives.buffers import arrays
from rpcdist._collectives.comm.collective import Collective
from rpcdist._wire.buffers.cuda_staging import StagingBuffer, to_host
from rpcdist._wire.buffers.torch_views import address_of, is_dense, is_permuted


def _needs_stand_in(out: Any) -> bool:
    """One that cannot be written is left for `arrays.take_out` to refuse, since some members ignore their `out`."""
    if not (arrays.is_on_gpu(out) and is_dense(out)):
        return False
    if not out.numel():
        return True
    return not arrays.repeats_elements(out.shape, out.stride()) and bool(out.untyped_storage().data_ptr())


def _as_elements(tensor: Any) -> Any:
    """A dense tensor in a form that travels unpickled, so that it fits an `out`, and still names its device."""
    if not is_permuted(tensor):
        return tensor.detach()
    address_of(tensor)  # a kernel that reads freed storage would ruin the process's CUDA context
    return tensor.detach().contiguous()


def receivable(out: Any) -> Any:
    """The `out` to give to a `recv`."""
    return StagingBuffer(out) if out is not None and _needs_stand_in(out) else out


def into(out: Any, algorithm: Callable[..., Any]) -> Callable[..., Any]:
    """`algorithm`, whose first argument is what it sends and whose last is `out`, made fit for this `out`."""
    if out is None or not _needs_stand_in(out):
        return algorithm

    @wraps(algorithm)
    def staged(coll: Collective, x: Any, *rest: Any) -> Any:
        is_broadcast_root = algorithm is data_movement.broadcast and coll.ranks.resolve(rest[0], "root") == coll.rank
        if is_broadcast_root and (x is None or x is out):
            algorithm(coll, _as_elements(out), rest[0], None)
            return out
        stand_in = StagingBuffer(out)
        if is_broadcast_root and arrays.is_on_gpu(x) and is_dense(x):
            x = _as_elements(x)
        if algorithm is reduce.all_reduce and x is out:  # one buffer will do for both
            x = stand_in.host = to_host(x)
        result = algorithm(coll, x, *rest[:-1], stand_in.host)
        if result is None:
            return None
        stand_in.wait_for_stream()
        coll.check()
        return (stand_in.upload(), result[1]) if isinstance(result, tuple) else stand_in.upload()

    return staged
