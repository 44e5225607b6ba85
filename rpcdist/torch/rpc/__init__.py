"""Stands in for `torch.distributed.rpc`, with torch's signatures, defaults and classes of errors."""

from rpcdist import WorkerInfo
from rpcdist.torch._unsupported import explain_absence as _explain_absence
from rpcdist.torch.rpc import functions
from rpcdist.torch.rpc._calls import remote, rpc_async, rpc_sync
from rpcdist.torch.rpc._lifecycle import get_rpc_timeout, get_worker_info, init_rpc, is_available, shutdown
from rpcdist.torch.rpc._options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions
from rpcdist.torch.rpc._rref import RRef

PyRRef = RRef

__all__ = [
    "BackendType",
    "PyRRef",
    "RRef",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

__getattr__ = _explain_absence(__name__)

for _class in (BackendType, RRef, RpcBackendOptions, TensorPipeRpcBackendOptions):
    _class.__module__ = __name__
