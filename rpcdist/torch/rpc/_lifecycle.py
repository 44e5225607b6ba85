"""Joining and leaving a job as torch does it."""

import math
import os
import re
import socket
import threading
from datetime import timedelta
from functools import partial
from typing import Any

import torch

import rpcdist
from rpcdist._api import current
from rpcdist._base.config import Address, Config, load_config
from rpcdist._base.errors import ConfigError
from rpcdist._membership.bootstrap.torch_store import TorchAddressStore
from rpcdist.torch.rpc import _routing
from rpcdist.torch.rpc._options import BackendType, RpcBackendOptions, TensorPipeRpcBackendOptions, check_devices

_NAME = re.compile(r"[A-Za-z0-9_:-]{1,127}")
_JOIN_SECONDS = 1800.0  # as long as torch waits
_CONNECT_SECONDS = 10.0

# Rank 0's store stays open for the whole job, since `init_process_group` may come to share it at any time.
_address_stores: list[TorchAddressStore] = []


def is_available() -> bool:
    """True: rpcdist brings its own transport."""
    return True


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Join a job, and wait until all its workers have.

    `name` has up to 127 letters, digits, `_`, `-` and `:`. `rank` and `world_size` come from the environment if
    they are left out. `init_process_group` may use the same port or file, before or after.

    If nothing supplies a world size, the group is dynamic: this waits only for rank 0, and each worker starts and
    shuts down on its own.
    """
    if backend is not None and not isinstance(backend, BackendType):
        raise TypeError(f"backend must be BackendType.TENSORPIPE or None, not {backend!r}")
    options = TensorPipeRpcBackendOptions() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, TensorPipeRpcBackendOptions):
        raise TypeError(f"rpc_backend_options must be a TensorPipeRpcBackendOptions, not {options!r}")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigError(f"name must be 1 to 127 letters, digits, '_', '-' or ':', not {name!r}", variables=["name"])
    check_devices(options)
    load = partial(
        load_config,
        name=name,
        rank=rank,
        world_size=world_size,
        init_method=options.init_method,
        rpc_timeout=options.rpc_timeout or math.inf,
        join_timeout=_JOIN_SECONDS,
    )
    try:
        config = load()
    except ConfigError as error:
        if error.variables != ("WORLD_SIZE",) or os.environ.get("WORLD_SIZE", "").strip():
            raise
        config = load(elastic=True)
    address_store = _address_store_for(config)
    if not rpcdist.is_initialized():  # before the join, since a handler may make calls at once
        _routing.set_device_maps(config, options.device_maps)
    worker = current.join(config, None, threading.Event(), address_store)
    _address_stores[:] = [address_store] if address_store else []
    unknown = options.device_maps.keys() - {info.name for info in worker.peers.infos.copy().values()}
    if unknown and not config.elastic:
        shutdown(graceful=False)
        raise ConfigError(f"device_maps names workers that are not in the job: {sorted(unknown)}")


def _address_store_for(config: Config) -> TorchAddressStore | None:
    """Return None where torch's port or file is not ours to open: torchrun, file://, a daemon, a bare Slurm step.

    An elastic job does without it too, since the store would end with rank 0.
    """
    address = config.coordinator
    if address is None or config.torchrun or config.slurm_nodes or config.elastic or not config.may_embed:
        return None
    return TorchAddressStore(lambda: _open_store(address, serve=config.rank == 0), config.job, address)


def _open_store(address: Address, serve: bool) -> Any:
    if not serve:  # torch would log each failed attempt
        socket.create_connection((address.host, address.port), _CONNECT_SECONDS).close()
    timeout = timedelta(seconds=_CONNECT_SECONDS)
    return torch.distributed.TCPStore(address.host, address.port, is_master=serve, timeout=timeout, multi_tenant=True)


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leave the job: if `graceful`, once every worker has called this and all calls are done. 0 is no time limit.

    In a dynamic group it waits only for this worker's own calls, and for those that it is serving.
    """
    if not current.get().requested.world_size and graceful:
        rpcdist.leave(timeout or None)
        return
    _address_stores.clear()  # before the others are let go, so that none finds the old store when it joins its next job
    rpcdist.shutdown(graceful, timeout or None)


def get_worker_info(worker_name: Any = None) -> rpcdist.WorkerInfo:
    """The worker with this name; by default this one."""
    return rpcdist.get_worker_info(None if worker_name is None else _routing.rank_of(current.get(), worker_name))


def get_rpc_timeout() -> float:
    """The default time limit of a call in seconds, or 0 for none."""
    seconds = current.get().config.rpc_timeout
    return 0.0 if seconds == math.inf else seconds
