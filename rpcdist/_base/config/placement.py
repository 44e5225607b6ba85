"""Where the job meets, and this worker's place in it."""

from dataclasses import dataclass
from urllib.parse import parse_qsl

from rpcdist._base.config.addresses import Address, parse_address, parse_host, parse_port
from rpcdist._base.config.environment import Environment, Setting, clean
from rpcdist._base.config.launchers import detect_launch
from rpcdist._base.errors import ConfigError

MAX_WORLD_SIZE = 65536

_FIXES = {
    "MASTER_ADDR": "MASTER_ADDR to the host of rank 0 (127.0.0.1 for a job on one host)",
    "MASTER_PORT": "MASTER_PORT to a free port on rank 0's host (such as 29500)",
    "RANK": "RANK to this worker's number, counted from 0 (or pass rank=)",
    "WORLD_SIZE": "WORLD_SIZE to the number of workers (or pass world_size=)",
}


@dataclass(frozen=True, slots=True)
class Placement:
    coordinator: Address | None
    may_embed: bool
    rank: int
    world_size: int
    launcher_job: str | None


def find_placement(
    environment: Environment, init_method: str | None, rank: int | None, world_size: int | None, over_mpi: bool
) -> Placement:
    address, query = _parse_init_method(init_method)
    method = "env://" if address is None else "tcp://"
    may_embed = True
    missing: list[str] = []
    if address is None and (daemon := environment.get("RPCDIST_COORDINATOR")):
        address, may_embed = parse_address(daemon.source, daemon.text), False
    elif address is None and (not over_mpi or environment.get("MASTER_ADDR")):
        address = _master_address(environment, missing)

    launch = detect_launch(environment)
    given_rank = _argument("rank", rank) or query.get("rank") or environment.get("RANK") or launch.rank
    given_size = (
        _argument("world_size", world_size)
        or query.get("world_size")
        or environment.get("WORLD_SIZE")
        or launch.world_size
    )
    missing += [name for name, given in (("RANK", given_rank), ("WORLD_SIZE", given_size)) if given is None]
    if missing or given_rank is None or given_size is None:
        raise _missing_error(environment, method, missing)

    rank, world_size = given_rank.integer(least=0), given_size.integer(least=1)
    if world_size > MAX_WORLD_SIZE:
        raise given_size.error(f"is too large: a job has at most {MAX_WORLD_SIZE} workers.")
    if rank >= world_size:
        raise ConfigError(
            f"{given_rank} is not under {given_size}: ranks run from 0 to {world_size - 1}.",
            variables=[given_rank.source, given_size.source],
        )
    # Workers that number themselves may come from several launches, whose job ids differ.
    return Placement(address, may_embed, rank, world_size, launch.job if given_rank is launch.rank else None)


def _argument(name: str, value: int | None) -> Setting | None:
    return None if value is None or value == -1 else Setting(name, clean(str(value)))


def _parse_init_method(init_method: str | None) -> tuple[Address | None, dict[str, Setting]]:
    if init_method is None:
        return None, {}
    setting = Setting("init_method", clean(str(init_method)))
    scheme, separator, rest = setting.text.partition("://")
    scheme = scheme.lower()
    location, _, query = rest.partition("?")
    location = location.rstrip("/")
    if scheme == "file":
        raise setting.error("is not supported by this version of rpcdist: use env:// or tcp://host:port.")
    if not separator or scheme not in ("env", "tcp") or (scheme == "env" and location):
        raise setting.error("is not a way to meet: use env:// or tcp://host:port.")

    values: dict[str, Setting] = {}
    for key, value in parse_qsl(query, keep_blank_values=True):
        if key not in ("rank", "world_size") or key in values:
            raise setting.error(f"has an unknown or repeated parameter {key!r}: it takes rank and world_size.")
        values[key] = Setting(key, value)
    if scheme == "env":
        return None, values
    host, port = parse_host(setting, location)
    if port is None:
        raise setting.error("has no port: write tcp://host:port, with an IPv6 host in brackets.")
    return Address(host, port), values


def _master_address(environment: Environment, missing: list[str]) -> Address | None:
    """The address in MASTER_ADDR and MASTER_PORT; else None, with what it lacks added to `missing`."""
    given_host, given_port = environment.get("MASTER_ADDR"), environment.get("MASTER_PORT")
    host, port = parse_host(given_host, given_host.text) if given_host else (None, None)
    if given_port is not None:
        if port not in (None, parse_port(given_port)):
            raise ConfigError(
                f"{given_host} and {given_port} name different ports: leave the port out of MASTER_ADDR.",
                variables=["MASTER_ADDR", "MASTER_PORT"],
            )
        port = parse_port(given_port)
    missing += [name for name, value in (("MASTER_ADDR", host), ("MASTER_PORT", port)) if value is None]
    return None if host is None or port is None else Address(host, port)


def _missing_error(environment: Environment, method: str, missing: list[str]) -> ConfigError:
    lines = [f"Cannot join a job by {method} rendezvous:"]
    for name in missing:
        hints = [f" ({found!r} is set: did you mean {name}?)" for found in environment.lookalikes(name)]
        lines.append(f"  environment variable {name} expected, but not set{''.join(hints)}")
    lines.append(f"Set {'; '.join(_FIXES[name] for name in missing)}.")
    lines.append("On one host, `rpcdist run -n 4 script.py` sets them all.")
    return ConfigError("\n".join(lines), variables=missing)
