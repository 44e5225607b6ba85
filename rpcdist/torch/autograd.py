"""Stands in for `torch.distributed.autograd`: backward passes that cross workers."""

from rpcdist.torch._autograd.api import backward, context, get_gradients, is_available
from rpcdist.torch._unsupported import explain_absence as _explain_absence

__all__ = ["backward", "context", "get_gradients", "is_available"]

__getattr__ = _explain_absence(__name__)

context.__module__ = __name__
