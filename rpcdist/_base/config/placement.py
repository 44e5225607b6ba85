"""Where the job meets, and this worker's place in it."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote

from rpcdist._base.config.addresses import Address, parse_address, parse_host, parse_port
from rpcdist._base.config.environment import Environment, Setting, clean
from rpcdist._base.config.launchers import Launch, detect_launch
from rpcdist._base.errors import ConfigError

MAX_WORLD_SIZE = 65536
HOW_TO_JOIN = "To join a job that already runs, pass elastic=True to init_rpc, or set RPCDIST_ELASTIC=1"

_FIXES = {
    "MASTER_ADDR": "MASTER_ADDR to the host of rank 0 (127.0.0.1 for a job on one host)",
    "MASTER_PORT": "MASTER_PORT to a free port on rank 0's host (such as 29500)",
    "RANK": "RANK to this worker's number, counted from 0 (or pass rank=)",
    "WORLD_SIZE": "WORLD_SIZE to the number of workers (or pass world_size=)",
}


@dataclass(frozen=True, slots=True)
class Rendezvous:
    """Where the job meets: at an address, through a file, or with neither over MPI."""

    origin: str
    address: Address | None = None
    file: Path | None = None
    may_embed: bool = True
    nodes: tuple[str, ...] = ()  # as in Launch, if the address comes from there


@dataclass(frozen=True, slots=True)
class Placement:
    rendezvous: Rendezvous
    rank: int
    world_size: int
    launcher_job: str | None
    torchrun: bool
    one_host: bool
    origins: dict[str, str]


def find_placement(
    environment: Environment,
    init_method: str | None,
    rank: int | None,
    world_size: int | None,
    port_range: range | None,
    over_mpi: bool,
    elastic: bool = False,
) -> Placement:
    rendezvous, query = _parse_init_method(init_method)
    method = "env://" if rendezvous is None else "file://" if rendezvous.file else "tcp://"
    launch = detect_launch(environment)
    given_rank = _argument("rank", rank) or query.get("rank") or environment.get("RANK") or launch.rank
    given_size = (
        _argument("world_size", world_size)
        or query.get("world_size")
        or environment.get("WORLD_SIZE")
        or launch.world_size
    )
    if launch.world_size and given_size and launch.world_size.text != given_size.text:
        launch = Launch(launch.name, launch.rank, job=launch.job)  # it started only a part of the job

    missing: list[str] = []
    rendezvous = rendezvous or find_rendezvous(environment, launch, port_range, missing, over_mpi=over_mpi)
    if not elastic:
        missing += [name for name, given in (("RANK", given_rank), ("WORLD_SIZE", given_size)) if given is None]
    if rendezvous is None or missing:
        raise _missing_error(environment, method, missing)

    rank = given_rank.integer(least=0) if given_rank else -1
    world_size = given_size.integer(least=1) if given_size else 0
    for given, count in ((given_size, world_size), (given_rank, rank + 1 if elastic else 0)):
        if given and count > MAX_WORLD_SIZE:
            raise given.error(f"is too large: a job has at most {MAX_WORLD_SIZE} workers.")
    if given_rank and given_size and rank >= world_size and not elastic:
        raise ConfigError(
            f"{given_rank} is not under {given_size}: ranks run from 0 to {world_size - 1}. {HOW_TO_JOIN}.",
            variables=[given_rank.source, given_size.source],
        )
    # Workers that number themselves may come from several launches, whose job ids differ.
    job = launch.job if given_rank is launch.rank else None
    givens = {"rank": given_rank, "world_size": given_size}
    is_all_local = given_size is not None and environment.text("LOCAL_WORLD_SIZE") == given_size.text
    return Placement(
        rendezvous,
        rank,
        world_size,
        launcher_job=job,
        torchrun=is_torchrun_port(environment, rendezvous),
        one_host=(world_size == 1 and not elastic) or launch.one_host or is_all_local,
        origins={field: given.source for field, given in givens.items() if given} | {"job": launch.name if job else ""},
    )


def place_client(environment: Environment, address: str | None) -> Placement:
    """A client has no place in the job, whatever launcher has started its process."""
    if address is None:
        rendezvous = find_rendezvous(environment, Launch(), None, missing := list[str](), over_mpi=False)
    elif "://" in address:
        rendezvous, missing = _parse_init_method(address, "address")[0], []
    else:
        rendezvous, missing = Rendezvous("address", parse_address("address", address)), []
    if rendezvous is None:
        problem = "connect() needs the job's address: pass host:port, as in agent.address, or set RPCDIST_COORDINATOR."
        raise ConfigError(problem, variables=missing or ["address"])
    return Placement(rendezvous, -1, 0, None, torchrun=False, one_host=False, origins={})


def find_rendezvous(
    environment: Environment, launch: Launch, port_range: range | None, missing: list[str], *, over_mpi: bool
) -> Rendezvous | None:
    """Return the rendezvous that the variables give. Otherwise add those that are unset to `missing`."""
    if daemon := environment.get("RPCDIST_COORDINATOR"):
        return Rendezvous(daemon.source, parse_address(daemon.source, daemon.text), may_embed=False)
    given_host = environment.get("MASTER_ADDR")
    if given_host is None and over_mpi:
        return Rendezvous("MPI")
    if given_host is None and launch.directory and launch.job:
        return Rendezvous(launch.name, file=launch.directory / quote(launch.job, safe="@", errors="replace"))

    nodes = () if given_host else launch.nodes
    given_host, given_port = given_host or launch.host, environment.get("MASTER_PORT")
    host, port = parse_host(given_host, given_host.text) if given_host else (None, None)
    origins = [setting.source for setting in (given_host, given_port) if setting]
    if given_port is not None:
        if port not in (None, parse_port(given_port)):
            raise ConfigError(
                f"{given_host} and {given_port} name different ports: leave the port out of MASTER_ADDR.",
                variables=["MASTER_ADDR", "MASTER_PORT"],
            )
        port = parse_port(given_port)
    elif port is None:
        port = launch.port(port_range)
        origins.append(f"the port for this {launch.name} job")
    missing += [name for name, value in (("MASTER_ADDR", host), ("MASTER_PORT", port)) if value is None]
    if host is None or port is None:
        return None
    return Rendezvous(" and ".join(origins), Address(host, port), nodes=nodes)


def is_torchrun_port(environment: Environment, rendezvous: Rendezvous) -> bool:
    """Whether the store of torchrun's agent holds the rendezvous's port."""
    return (
        environment.text("TORCHELASTIC_USE_AGENT_STORE") == "True"
        and rendezvous.may_embed
        and rendezvous.address is not None
        and environment.text("MASTER_PORT") == str(rendezvous.address.port)
    )


def _argument(name: str, value: int | None) -> Setting | None:
    return None if value is None or value == -1 else Setting(name, clean(str(value)))


def _parse_init_method(
    init_method: str | None, source: str = "init_method"
) -> tuple[Rendezvous | None, dict[str, Setting]]:
    if init_method is None:
        return None, {}
    setting = Setting(source, clean(str(init_method)))
    scheme, separator, rest = setting.text.partition("://")
    scheme = scheme.lower()
    location, _, query = rest.partition("?")
    if not separator or scheme not in ("env", "tcp", "file") or (scheme == "env" and location.rstrip("/")):
        raise setting.error("is not a way to meet: use env://, tcp://host:port or file:///shared/path.")

    values: dict[str, Setting] = {}
    for key, value in parse_qsl(query, keep_blank_values=True):
        if key not in ("rank", "world_size") or key in values:
            raise setting.error(f"has an unknown or repeated parameter {key!r}: it takes rank and world_size.")
        values[key] = Setting(key, value)
    if scheme == "env":
        return None, values
    if scheme == "file":
        return Rendezvous(setting.source, file=_parse_path(setting, location)), values
    host, port = parse_host(setting, location.rstrip("/"))
    if port is None:
        raise setting.error("has no port: write tcp://host:port, with an IPv6 host in brackets.")
    return Rendezvous(setting.source, Address(host, port)), values


def _parse_path(setting: Setting, location: str) -> Path:
    path = Path(unquote(location))
    if not path.is_absolute() or not path.name or "\0" in str(path):
        raise setting.error("names no file: write an absolute path after file://, as in file:///shared/job1.")
    if not path.parent.is_dir():
        raise setting.error(f"is not usable, as {path.parent} is no directory: choose one that all hosts share.")
    return path


def _missing_error(environment: Environment, method: str, missing: list[str]) -> ConfigError:
    lines = [f"Cannot join a job by {method} rendezvous:", *map(environment.describe_missing, missing)]
    lines.append(f"Set {'; '.join(_FIXES[name] for name in missing)}.")
    lines.append("On one host, `rpcdist run -n 4 script.py` sets them all.")
    return ConfigError("\n".join(lines), variables=missing)
