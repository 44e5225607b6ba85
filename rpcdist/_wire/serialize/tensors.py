"""How tensors are pickled: only the elements that they view, and large ones beside the stream, uncopied.

Imported when the first tensor is sent or received.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from rpcdist._base.errors import RpcdistError
from rpcdist._wire.buffers.cuda_staging import to_device, to_host
from rpcdist._wire.buffers.torch_views import TensorHook, address_of, elements_of, is_dense, memory_order
from rpcdist._wire.buffers.view import BufferView

_Tensor = torch.Tensor
_Parameter = torch.nn.Parameter
_CPU = torch.device("cpu")

# The methods that take a sparse tensor apart, by layout, in the order that its constructor takes the parts.
_BY_ROWS = ("crow_indices", "col_indices", "values")
_BY_COLUMNS = ("ccol_indices", "row_indices", "values")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}

Reserve = Callable[[BufferView], Any]


def reduce_tensor(tensor: Any, hook: TensorHook | None, reserve: Reserve, small: int) -> Any:
    """Elements that take under `small` bytes go into the stream. NotImplemented leaves the tensor to torch."""
    kind: Any = type(tensor)
    make: Callable[..., Any]
    dense = is_dense(tensor)
    if kind is not _Tensor and kind is not _Parameter and not _adds_only_attributes(kind):
        return _leave_to_torch(tensor, hook)
    if tensor.is_meta or not (dense or tensor.layout in _SPARSE_PARTS):
        return _leave_to_torch(tensor, hook)
    device = tensor.device if hook is None else hook.device_for(tensor.device)
    requires_grad = tensor.requires_grad
    state = vars(tensor)
    bare = tensor if kind is _Tensor else tensor.as_subclass(_Tensor) if dense else tensor.detach()
    if dense:
        make, parts = _make_dense, _dense_parts(bare, reserve, small)
        if kind is _Tensor and not requires_grad and not state and device == _CPU:
            return make, parts
    else:
        make, parts = _make_sparse, _sparse_parts(bare.detach())
    tracking = hook.track(tensor) if requires_grad and hook is not None and hook.is_tracking() else None
    finish = (None if kind is _Tensor else kind, None if device == _CPU else str(device), requires_grad, tracking)
    return _make_tensor, (make, parts, *finish), state or None, None, None, _fill_attributes


@cache
def _adds_only_attributes(kind: type) -> bool:
    base = _Parameter if issubclass(kind, _Parameter) else _Tensor
    own = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__")
    has_slots = any(vars(parent).get("__slots__") for parent in kind.__mro__)
    return not has_slots and all(getattr(kind, name) is getattr(base, name) for name in own)


def _leave_to_torch(tensor: Any, hook: TensorHook | None) -> Any:
    if hook is not None and hook.is_tracking() and tensor.requires_grad and not isinstance(tensor, _Parameter):
        raise RpcdistError(
            f"Gradients cannot flow back to this {type(tensor).__name__}, which is nested, meta or pickles itself. "
            "Send the plain tensors in it, or send tensor.detach()."
        )
    if tensor.is_quantized and tensor.untyped_storage().nbytes() > tensor.nbytes:
        return tensor.clone().__reduce_ex__(5)  # torch would send the whole storage of a view
    return NotImplemented


def _dense_parts(tensor: Any, reserve: Reserve, small: int) -> tuple[Any, ...]:
    if not tensor.is_cpu:
        tensor = to_host(tensor)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    shape, nbytes = tuple(tensor.shape), tensor.nbytes
    strides = None
    if not tensor.is_contiguous():
        # A transposed or channels-last tensor keeps its order in memory, so neither side has to shuffle it.
        if (permuted := tensor.detach().permute(memory_order(tensor))).is_contiguous():
            strides, tensor = tensor.stride(), permuted
        elif nbytes < small:
            tensor = tensor.detach().contiguous()
    if nbytes >= small:
        memory = reserve(BufferView(elements_of(tensor)))
    else:
        memory = ctypes.string_at(address_of(tensor), nbytes) if nbytes else b""
    return memory, _name_of(tensor.dtype), shape, strides


def _sparse_parts(tensor: Any) -> tuple[Any, ...]:
    parts = [to_host(getattr(tensor, method)()) for method in _SPARSE_PARTS[tensor.layout]]
    return parts, _name_of(tensor.layout), tuple(tensor.shape), tensor.is_sparse and tensor.is_coalesced()


@cache
def _name_of(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def _make_dense(memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Any:
    if torch.is_inference_mode_enabled():
        return _outside_inference(_make_dense, memory, dtype, shape, strides)
    if type(memory) is bytes:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=_CPU)
        ctypes.memmove(tensor.data_ptr(), memory, len(memory))
    else:
        # Reshaped in place, since autograd has stricter rules for a view.
        tensor = torch.frombuffer(memory, dtype=getattr(torch, dtype))
        if len(shape) != 1:
            tensor.resize_(shape)
    return tensor if strides is None else tensor.as_strided_(shape, strides)


def _make_sparse(parts: list[Any], layout: str, shape: tuple[int, ...], coalesced: bool) -> Any:
    options = {"device": parts[-1].device, "check_invariants": False}
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(*parts, shape, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, shape, layout=getattr(torch, layout), **options)


def _make_tensor(
    make: Callable[..., Any], parts: tuple[Any, ...], kind: Any, device: str | None, requires_grad: bool, tracking: Any
) -> Any:
    if torch.is_inference_mode_enabled():
        return _outside_inference(_make_tensor, make, parts, kind, device, requires_grad, tracking)
    tensor = make(*parts)
    if device is not None:
        tensor = to_device(tensor, device)
    if kind is not None:
        tensor = _Tensor._make_subclass(kind, tensor)
    if tracking is not None:
        return tracking[0](tensor, *tracking[1:])
    return tensor.requires_grad_() if requires_grad else tensor


def _outside_inference(make: Callable[..., Any], *args: Any) -> Any:
    """What arrives must not depend on the mode of the thread that happens to unpickle it."""
    with torch.inference_mode(False):
        return make(*args)


def _fill_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
