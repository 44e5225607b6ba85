"""Stands in for `torch.distributed.nn.api.remote_module`."""

from rpcdist.torch._remote_module import RemoteModule

__all__ = ["RemoteModule"]
