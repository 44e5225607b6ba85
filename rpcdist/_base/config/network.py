"""Which of this host's addresses and ports a worker uses."""

import re

from rpcdist._base.config.addresses import is_wildcard, parse_host
from rpcdist._base.config.environment import Environment


def host_addresses() -> dict[str, tuple[str, ...]]:
    """This host's addresses by interface, IPv4 first. Link-local ones, which no other host can name, are left out."""
    import ifaddr  # imported late, since it runs ldconfig and most jobs never need it

    return {
        adapter.nice_name: (
            *(ip.ip for ip in adapter.ips if isinstance(ip.ip, str)),
            *(ip.ip[0] for ip in adapter.ips if isinstance(ip.ip, tuple) and not ip.ip[2]),
        )
        for adapter in ifaddr.get_adapters()
    }


def find_interface(environment: Environment) -> tuple[str, ...]:
    """The addresses of the interface that was asked for, if any."""
    given = environment.get("RPCDIST_INTERFACE")
    if given is None:
        return ()
    usable = {name: addresses for name, addresses in host_addresses().items() if addresses}
    if given.text not in usable:
        choices = ", ".join(f"{name} ({addresses[0]})" for name, addresses in usable.items())
        raise given.error(f"is not an interface with an address on this host. It has {choices or 'none'}.")
    return usable[given.text]


def find_advertised(environment: Environment) -> str | None:
    given = environment.get("RPCDIST_ADVERTISE_ADDR")
    if given is None:
        return None
    host, port = parse_host(given, given.text)
    if port is not None:
        raise given.error("has a port: give only the host, and choose ports with RPCDIST_PORT_RANGE.")
    if is_wildcard(host):
        raise given.error("is no address that others can connect to: give the one by which they reach this host.")
    return host


def find_port_range(environment: Environment) -> range | None:
    given = environment.get("RPCDIST_PORT_RANGE")
    if given is None:
        return None
    match = re.fullmatch(r"([0-9]{1,5})(?:\s*[-:]\s*([0-9]{1,5}))?", given.text)
    if match is None or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise given.error("is not a range of ports: write the first and the last, such as 30000-30100.")
    return range(int(match[1]), int(match[2] or match[1]) + 1)
