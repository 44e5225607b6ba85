"""Stands in for the RPC part of `torch.distributed.optim`."""

from rpcdist.torch._absent import explain_absence as _explain_absence
from rpcdist.torch._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer"]

__getattr__ = _explain_absence(__name__)

DistributedOptimizer.__module__ = __name__
