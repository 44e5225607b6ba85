"""What array.c asks of numpy and torch, so that it needs the headers of neither."""

import sys
from typing import Any

import numpy as np

# In the order of `enum dtype` in speedups.h.
NAMES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip
# numpy knows bfloat16 only once ml_dtypes is imported.
DTYPES = tuple(None if name == "bfloat16" else np.dtype(name) for name in NAMES)
ndarray, empty = np.ndarray, np.empty

_TENSOR_CODES: dict[Any, int] = {}


def code_of(dtype: np.dtype[Any]) -> int:
    """Return the code of a dtype that is not itself in DTYPES, as that of an unpickled array is not, or else -1."""
    if dtype.isnative and dtype.metadata is None and dtype.fields is None and dtype.name in NAMES:
        return NAMES.index(dtype.name)
    return -1


def describe_tensor(x: Any) -> tuple[Any, int, int, tuple[int, ...]] | None:
    """Return the storage, address, dtype code and shape of a plain, contiguous CPU tensor. None for anything else."""
    torch = sys.modules.get("torch")
    if type(x) is not getattr(torch, "Tensor", None):
        return None
    assert torch is not None
    if not _TENSOR_CODES:
        _TENSOR_CODES.update({getattr(torch, name): code for code, name in enumerate(NAMES)})
    code = _TENSOR_CODES.get(x.dtype)
    if code is None or not x.is_cpu or x.requires_grad or x.layout is not torch.strided or x.is_nested or x.__dict__:
        return None
    if not x.is_contiguous() or x.is_conj() or x.is_neg():
        return None
    try:
        storage = x.untyped_storage()
        return (storage, x.data_ptr(), code, x.shape) if storage.data_ptr() else None
    except RuntimeError:  # it wraps other tensors, as under vmap
        return None


def new_array(shape: tuple[int, ...], code: int, is_tensor: bool) -> Any:
    """Return an empty tensor, or an array of a dtype that is not in DTYPES."""
    if is_tensor:
        import torch

        try:
            return torch.empty(shape, dtype=getattr(torch, NAMES[code]), device="cpu")
        except RuntimeError as error:
            if "allocate" in str(error):  # torch has no class for this error on the CPU
                raise MemoryError(str(error)) from None
            raise
    import ml_dtypes

    return np.empty(shape, ml_dtypes.bfloat16)
