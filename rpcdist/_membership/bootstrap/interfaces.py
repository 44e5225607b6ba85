"""Chooses which of this host's addresses to listen on, and which to advertise."""

import socket

from rpcdist._base.config import Address, Config, host_addresses, is_loopback, is_wildcard
from rpcdist._base.sockets import check_bindable, resolve, route_to


def every_interface() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def listening_host(config: Config, written: str | None, literal: Address | None) -> str:
    """Return the address to listen on, given a host that all workers reach, both as written and as resolved here.

    Raises OSError if there is no route to it.
    """
    if config.interface:
        ipv6 = literal is not None and ":" in literal.host
        return min(config.interface, key=lambda host: (":" in host) != ipv6)
    if config.advertised:
        return advertised_bind(config.advertised)
    if written is None or literal is None:
        return "127.0.0.1" if config.one_host else every_interface()
    route = route_to(literal)
    return every_interface() if others_come_another_way(config, written, route) else route


def others_come_another_way(config: Config, written: str, literal: str) -> bool:
    """Return whether a host name resolves to loopback only on that host itself, as on Debian."""
    kept_local = config.one_host or (bool(config.interface) and all(map(is_loopback, config.interface)))
    return is_loopback(literal) and not is_loopback(written) and not kept_local


def hosts_to_publish(config: Config, listening: str, near: Address | None) -> tuple[str, ...]:
    if config.advertised or not is_wildcard(listening):
        return (config.advertised or listening,)
    # The name may mean nothing on the other hosts, so the addresses follow it.
    addresses = [host for hosts in host_addresses().values() for host in hosts if not is_loopback(host)]
    name = near.host if near else socket.gethostname()
    # A worker that came by "localhost" would listen on loopback, where the other hosts cannot reach it.
    return (*addresses, name) if is_loopback(name) else (name, *addresses)


def advertised_bind(host: str) -> str:
    """Return the address to bind for an advertised host, which behind NAT is not a local address."""
    try:
        address = resolve(Address(host, 0))[0]
        check_bindable(address)
    except OSError:
        return every_interface()
    return every_interface() if is_loopback(address.host) and not is_loopback(host) else address.host
