"""Stands in for the RPC part of `torch.distributed.optim`."""

from rpcdist.torch._optimizer import DistributedOptimizer
from rpcdist.torch._unsupported import explain_absence as _explain_absence

__all__ = ["DistributedOptimizer"]

__getattr__ = _explain_absence(__name__)

DistributedOptimizer.__module__ = __name__
