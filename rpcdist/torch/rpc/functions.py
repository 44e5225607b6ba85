"""Stands in for `torch.distributed.rpc.functions`."""

from rpcdist.torch.rpc._calls import async_execution

__all__ = ["async_execution"]
