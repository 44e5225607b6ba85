"""Stands in for the RPC part of `torch.distributed.nn`."""

from rpcdist.torch._unsupported import explain_absence as _explain_absence
from rpcdist.torch.nn.api.remote_module import RemoteModule

__all__ = ["RemoteModule"]

__getattr__ = _explain_absence(__name__)

RemoteModule.__module__ = __name__
