"""Reading every setting, once. An argument beats the environment."""

import os
from collections.abc import Mapping

from rpcdist._base.capabilities import capability
from rpcdist._base.config.addresses import parse_address
from rpcdist._base.config.environment import Environment, Setting
from rpcdist._base.config.launchers import detect_launch
from rpcdist._base.config.names import name_problem
from rpcdist._base.config.placement import find_placement
from rpcdist._base.config.settings import Config, DaemonConfig
from rpcdist._base.config.tokens import find_token
from rpcdist._base.durations import Duration, to_seconds
from rpcdist._base.errors import BackendUnavailableError, ConfigError

_BACKENDS = ("native", "mpi")
_TRANSPORTS = ("auto", "tcp")

# Ignoring one of these would leave a job less protected, or on another network, than its owner believes.
_UNSUPPORTED = (
    "RPCDIST_TLS_CERT",
    "RPCDIST_TLS_KEY",
    "RPCDIST_TLS_CA",
    "RPCDIST_INTERFACE",
    "RPCDIST_ADVERTISE_ADDR",
    "RPCDIST_PORT_RANGE",
)


def load_config(
    *,
    name: str | None = None,
    backend: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    init_method: str | None = None,
    rpc_timeout: Duration = 60.0,
    join_timeout: Duration = 300.0,
    token: str | bytes | None = None,
    environ: Mapping[str, str] | None = None,
) -> Config:
    """A worker's settings. Creates the default token file if it is needed and missing."""
    environment = Environment(environ)
    backend = _backend(backend)
    _refuse_unsupported(environment)
    if backend == "mpi":
        _require_mpi_launcher(environment)
    place = find_placement(environment, init_method, rank, world_size, over_mpi=backend == "mpi")
    job = environment.get("RPCDIST_JOB")
    return Config(
        name=_name("name", f"worker{place.rank}" if name is None else name),
        rank=place.rank,
        world_size=place.world_size,
        backend=backend,
        job=_name("RPCDIST_JOB", job.text if job else place.launcher_job or "default"),
        coordinator=place.coordinator,
        may_embed=place.may_embed,
        rpc_timeout=_seconds("rpc_timeout", rpc_timeout, 60.0),
        join_timeout=_seconds("join_timeout", join_timeout, 300.0),
        peer_timeout=_peer_timeout(environment),
        transport=_transport(environment),
        chunk_bytes=environment.integer("RPCDIST_CHUNK_BYTES", 512 * 1024),
        max_threads=environment.integer("RPCDIST_MAX_THREADS", 2048),
        max_message_bytes=environment.integer("RPCDIST_MAX_MESSAGE_BYTES", _physical_memory()),
        token=find_token(environment, token),  # last, so that a wrong setting creates no file
    )


def load_daemon_config(bind: str, environ: Mapping[str, str] | None = None) -> DaemonConfig:
    environment = Environment(environ)
    _refuse_unsupported(environment)
    return DaemonConfig(
        bind=parse_address("--bind", bind, least_port=0),
        peer_timeout=_peer_timeout(environment),
        token=find_token(environment, None),
    )


def _backend(backend: object) -> str:
    name = "native" if backend is None else str(backend).strip().lower()
    if name not in _BACKENDS:
        raise BackendUnavailableError(
            f"There is no backend {backend!r}. The known ones are {' and '.join(map(repr, _BACKENDS))}.",
            backend=str(backend),
        )
    return name


def _require_mpi_launcher(environment: Environment) -> None:
    if detect_launch(environment).world_size is None:
        problem = capability("mpi").reason or "mpirun did not start this process: run `mpirun -n 4 python script.py`"
        raise BackendUnavailableError(f"backend='mpi' cannot run: {problem}", backend="mpi")


def _refuse_unsupported(environment: Environment) -> None:
    if found := [name for name in _UNSUPPORTED if environment.get(name)]:
        raise ConfigError(
            f"{', '.join(found)}: not supported by this version of rpcdist. Unset to run without: "
            "connections are then not encrypted, and each worker listens on a free port of its route to the "
            "coordinator.",
            variables=found,
        )


def _name(source: str, name: object) -> str:
    if not isinstance(name, str):
        raise ConfigError(f"{source} must be a str, not {name!r}.", variables=[source])
    if problem := name_problem(name):
        raise Setting(source, name).error(f"{problem}: choose a short, printable name.")
    return name


def _seconds(name: str, value: Duration, default: float) -> float:
    try:
        return to_seconds(value, default, name)
    except (TypeError, ValueError) as error:
        raise ConfigError(str(error), variables=[name]) from None


def _peer_timeout(environment: Environment) -> float:
    given = environment.get("RPCDIST_PEER_TIMEOUT")
    return given.seconds() if given else 30.0


def _transport(environment: Environment) -> str:
    given = environment.get("RPCDIST_TRANSPORT")
    if given and given.text.lower() not in _TRANSPORTS:
        raise given.error(f"is not a transport: use {' or '.join(_TRANSPORTS)}.")
    return given.text.lower() if given else "auto"


def _physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
