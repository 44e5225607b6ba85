"""CPU tensors seen as numpy arrays, and back, with no copy. Imports torch only to make a tensor."""

import sys
from typing import Any

import numpy as np

from rpcdist._base.capabilities import capability
from rpcdist._wire.spans import Array


def is_tensor(obj: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(obj, torch.Tensor)


def is_plain_tensor(obj: Any) -> bool:
    """Whether its dtype, shape and elements are all there is to it."""
    if not is_tensor(obj) or type(obj) is not sys.modules["torch"].Tensor:
        return False
    return not (obj.requires_grad or vars(obj) or _obstacle(obj))


def dtype_named(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        # ml_dtypes teaches numpy more of torch's names, but torch takes no array of them back.
        if name not in np.sctypeDict or np.dtype(name).isbuiltin != 1:
            raise TypeError(f"numpy has no dtype for torch.{name}; convert the tensor, or view it as integers")
        return np.dtype(name)
    if not capability("bf16"):
        raise TypeError(capability("bf16").reason)
    bfloat16: np.dtype[Any] = np.dtype(sys.modules["ml_dtypes"].bfloat16)
    return bfloat16


def _obstacle(tensor: Any) -> str | None:
    if tensor.device.type != "cpu":
        return f"the tensor is on {tensor.device}; pass tensor.cpu()"
    if str(tensor.layout) != "torch.strided" or tensor.is_quantized or tensor.is_nested:
        return "the tensor is not dense"
    try:
        dtype_named(str(tensor.dtype).removeprefix("torch."))
    except TypeError as error:
        return str(error)
    return None


class _Memory:
    """Unlike `Tensor.numpy()`, this takes bfloat16, and leaves the tensor resizable."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        itemsize = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "typestr": f"|V{itemsize}",
            "strides": tuple(stride * itemsize for stride in tensor.stride()),
            "data": (tensor.data_ptr(), False),
        }


def array_of(tensor: Any, to_write: bool = False) -> Array:
    obstacle = _obstacle(tensor)
    if to_write and (tensor.is_conj() or tensor.is_neg()):
        obstacle = "a lazily conjugated or negated tensor cannot be written"
    if obstacle:
        raise TypeError(obstacle)
    tensor = tensor.detach().resolve_conj().resolve_neg()
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    return np.asarray(_Memory(tensor)).view(dtype) if tensor.numel() else np.empty(tuple(tensor.shape), dtype)


def tensor_of(array: Array) -> Any:
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
