"""Reading every setting, once. An argument beats the environment."""

from collections.abc import Mapping

from rpcdist._base.capabilities import capability
from rpcdist._base.config.addresses import Address, parse_address
from rpcdist._base.config.environment import Environment, Setting
from rpcdist._base.config.launchers import Launch, detect_launch
from rpcdist._base.config.names import name_problem
from rpcdist._base.config.network import find_advertised, find_interface, find_port_range
from rpcdist._base.config.placement import find_placement, find_rendezvous, is_torchrun_port
from rpcdist._base.config.settings import Access, Config
from rpcdist._base.config.tls import find_tls
from rpcdist._base.config.tokens import find_token, token_origin
from rpcdist._base.durations import Duration, to_seconds
from rpcdist._base.errors import BackendUnavailableError, ConfigError
from rpcdist._base.mpi import rank_and_size
from rpcdist._base.resources import usable_memory

_BACKENDS = ("native", "mpi")
_TRANSPORTS = ("auto", "tcp")

# The fields of `Config` that one variable sets.
_ORIGINS = {
    "job": "RPCDIST_JOB",
    "interface": "RPCDIST_INTERFACE",
    "advertised": "RPCDIST_ADVERTISE_ADDR",
    "port_range": "RPCDIST_PORT_RANGE",
    "tls": "RPCDIST_TLS_CERT",
    "metrics": "RPCDIST_METRICS",
    "peer_timeout": "RPCDIST_PEER_TIMEOUT",
    "transport": "RPCDIST_TRANSPORT",
    "direct_copy": "RPCDIST_DIRECT_COPY",
    "speedups": "RPCDIST_SPEEDUPS",
    "chunk_bytes": "RPCDIST_CHUNK_BYTES",
    "max_threads": "RPCDIST_MAX_THREADS",
    "max_message_bytes": "RPCDIST_MAX_MESSAGE_BYTES",
}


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
    if backend == "mpi" and detect_launch(environment).world_size is None:
        _require_mpi_launcher(environment)
        mpi_rank, mpi_size = rank_and_size()
        rank = mpi_rank if rank in (None, -1) else rank
        world_size = mpi_size if world_size in (None, -1) else world_size
    port_range = find_port_range(environment)
    place = find_placement(environment, init_method, rank, world_size, port_range, over_mpi=backend == "mpi")
    job = environment.get("RPCDIST_JOB")
    return Config(
        name=_name("name", f"worker{place.rank}" if name is None else name),
        rank=place.rank,
        world_size=place.world_size,
        backend=backend,
        job=_name("RPCDIST_JOB", job.text if job else place.launcher_job or "default"),
        coordinator=place.rendezvous.address,
        slurm_nodes=place.rendezvous.nodes,
        may_embed=place.rendezvous.may_embed,
        meeting_file=place.rendezvous.file,
        torchrun=place.torchrun,
        one_host=place.one_host,
        interface=find_interface(environment),
        advertised=find_advertised(environment),
        port_range=port_range,
        tls=find_tls(environment),
        metrics=_metrics(environment, place.rank),
        rpc_timeout=_seconds("rpc_timeout", rpc_timeout, 60.0),
        join_timeout=_seconds("join_timeout", join_timeout, 300.0),
        peer_timeout=_peer_timeout(environment),
        transport=_transport(environment),
        direct_copy=_is_auto(environment, "RPCDIST_DIRECT_COPY"),
        speedups=_is_auto(environment, "RPCDIST_SPEEDUPS"),
        chunk_bytes=environment.integer("RPCDIST_CHUNK_BYTES", 512 * 1024),
        max_threads=environment.integer("RPCDIST_MAX_THREADS", 2048),
        max_message_bytes=environment.integer("RPCDIST_MAX_MESSAGE_BYTES", usable_memory()),
        token=find_token(environment, token),  # last, so that a wrong setting creates no file
        origins={
            **place.origins,
            **{field: variable for field, variable in _ORIGINS.items() if environment.get(variable)},
            "coordinator": place.rendezvous.origin,
            "token": token_origin(environment, token),
        },
    )


def load_access(environ: Mapping[str, str] | None = None) -> Access:
    """The settings of a daemon, or of a client that is no worker."""
    environment = Environment(environ)
    return Access(
        peer_timeout=_peer_timeout(environment), tls=find_tls(environment), token=find_token(environment, None)
    )


def load_coordinator_address(environ: Mapping[str, str] | None = None) -> Address | None:
    """Where the variables say that a coordinator listens, if they do."""
    environment = Environment(environ)
    rendezvous = find_rendezvous(environment, Launch(), None, [], over_mpi=False)
    return None if rendezvous is None or is_torchrun_port(environment, rendezvous) else rendezvous.address


def _backend(backend: object) -> str:
    name = "native" if backend is None else str(backend).strip().lower()
    if name not in _BACKENDS:
        raise BackendUnavailableError(
            f"There is no backend {backend!r}. The known ones are {' and '.join(map(repr, _BACKENDS))}.",
            backend=str(backend),
        )
    return name


def _require_mpi_launcher(environment: Environment) -> None:
    """Refuse unless a launcher that gives no size started this process, as MPICH's does with -pmi-port."""
    if not environment.get("PMI_ID") and not environment.get("PMIX_NAMESPACE"):
        problem = capability("mpi").reason or "mpirun did not start this process: run `mpirun -n 4 python script.py`"
        raise BackendUnavailableError(f"backend='mpi' cannot run: {problem}", backend="mpi")


def _metrics(environment: Environment, rank: int) -> Address | None:
    if (given := environment.get("RPCDIST_METRICS")) is None:
        return None
    first = parse_address(given.source, given.text)
    if first.port + rank > 65535:
        raise given.error(f"leaves no port for rank {rank}, which adds its rank to it: choose a lower port.")
    return Address(first.host, first.port + rank)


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


def _is_auto(environment: Environment, variable: str) -> bool:
    given = environment.get(variable)
    if given and given.text.lower() not in ("auto", "off"):
        raise given.error("is not valid: use auto or off.")
    return not given or given.text.lower() == "auto"
