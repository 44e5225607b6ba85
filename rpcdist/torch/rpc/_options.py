"""The options of `init_rpc`. They keep TensorPipe's name, though rpcdist's own transport carries the calls."""

import enum
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch

from rpcdist._base.errors import ConfigError
from rpcdist.torch.rpc._call_context import DeviceMap


class BackendType(enum.Enum):
    """The values of `init_rpc`'s `backend`. `TENSORPIPE` is the only one."""

    TENSORPIPE = enum.auto()

    def __repr__(self) -> str:
        return str(self)


class RpcBackendOptions:
    """`rpc_timeout` is the default limit of a call in seconds, or 0 for none. `init_method` is where workers meet."""

    def __init__(self, rpc_timeout: float = 60.0, init_method: str = "env://") -> None:
        if not isinstance(rpc_timeout, Real | float):
            raise TypeError(f"rpc_timeout must be a number of seconds, not {rpc_timeout!r}")
        if not isinstance(init_method, str):
            raise TypeError(f"init_method must be a URL, not {init_method!r}")
        if not rpc_timeout >= 0:
            raise ConfigError(f"rpc_timeout must be 0 (no limit) or more, not {rpc_timeout}", variables=["rpc_timeout"])
        self.rpc_timeout = float(rpc_timeout)
        self.init_method = init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """Adds device maps. `num_worker_threads` has no effect, since handler threads are made on need.

    Args:
        device_maps: By the name of a callee, the device there for each device here. Results come back the other way.
        devices: The devices that this worker uses. If given, its device maps may name no others.
    """

    def __init__(
        self,
        *,
        num_worker_threads: int = 16,
        rpc_timeout: float = 60.0,
        init_method: str = "env://",
        device_maps: Mapping[str, Mapping[Any, Any]] | None = None,
        devices: Iterable[Any] | None = None,
        _transports: object = None,
        _channels: object = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        if _transports is not None or _channels is not None:
            raise ConfigError(
                "_transports and _channels are private to torch. To use TCP alone, set RPCDIST_TRANSPORT=tcp.",
                variables=["_transports", "_channels"],
            )
        if num_worker_threads <= 0:
            raise ConfigError(
                f"num_worker_threads must be 1 or more, not {num_worker_threads}", variables=["num_worker_threads"]
            )
        self.num_worker_threads = num_worker_threads
        self.device_maps: dict[str, DeviceMap] = {}
        for to, device_map in (device_maps or {}).items():
            self.set_device_map(to, device_map)
        self.set_devices(devices or ())

    def set_device_map(self, to: str, device_map: Mapping[Any, Any]) -> None:
        """Add to the map for calls to the worker named `to`. It must stay one to one."""
        merged = dict(self.device_maps.get(to, {}))
        for here, there in device_map.items():
            here, there = _device(here), _device(there)
            if merged.setdefault(here, there) != there:
                raise ValueError(f"{here} cannot map to {there} on {to}, since it maps to {merged[here]} already.")
        if len(set(merged.values())) < len(merged):
            raise ValueError(f"The device map for {to} must be one to one, so that results can come back: {merged}")
        self.device_maps[to] = merged

    def set_devices(self, devices: Iterable[Any]) -> None:
        """Set the devices that this worker uses."""
        self.devices = [_device(device) for device in devices]


def _device(given: Any) -> Any:
    device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    if device.type == "cuda" and device.index is None:
        raise ValueError("A CUDA device needs an index here, as in 'cuda:0'.")
    return torch.device("cpu") if device.type == "cpu" else device


def check_devices(options: TensorPipeRpcBackendOptions) -> None:
    """Check that this worker has the devices which the options name as its own."""
    if len(set(options.devices)) < len(options.devices):
        raise ValueError(f"devices names a device twice: {options.devices}")
    mapped = {device for device_map in options.device_maps.values() for device in device_map}
    for device in (*options.devices, *mapped):
        if device.type == "cuda" and device.index >= torch.cuda.device_count():
            raise ValueError(f"The options name {device}, but this worker sees {torch.cuda.device_count()} GPUs.")
        if options.devices and device not in options.devices and device.type != "cpu":
            raise ValueError(f"A device map starts from {device}, which is not among devices: {options.devices}")
