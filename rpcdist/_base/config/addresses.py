"""Hosts and ports, in the forms that people write."""

import ipaddress
import re
from dataclasses import dataclass

from rpcdist._base.config.environment import Setting, clean


@dataclass(frozen=True, slots=True)
class Address:
    host: str  # a literal address or a name, without brackets
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(source: str, text: str, *, least_port: int = 1) -> Address:
    """Read `host:port`. `source` names the variable or argument, for errors."""
    setting = Setting(source, clean(text))
    host, port = parse_host(setting, setting.text, least_port)
    if port is None:
        raise setting.error("has no port: write host:port, such as 10.0.0.1:29500 or [::1]:29500.")
    return Address(host, port)


def parse_host(setting: Setting, text: str, least_port: int = 1) -> tuple[str, int | None]:
    """Read a host with an optional port from `text`, which is all or part of the setting."""
    if "://" in text:
        raise setting.error(f"is a URL: leave out {text.partition('://')[0]}://.")
    if _is_ipv6(text):
        return text, None
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([\w.-]+))(?::(.*))?", text)
    if match is None or (match[1] and not _is_ipv6(match[1])):
        raise setting.error("does not name a host: write one like node1, 10.0.0.1 or [::1].")
    return match[1] or match[2], None if match[3] is None else _port(setting, match[3], least_port)


def parse_port(setting: Setting) -> int:
    if "://" in setting.text:
        raise setting.error(
            "is a URL, not a port. Kubernetes service links set it that way when a Service is named "
            f"'master': set {setting.source} to a number in the pod's env, or set enableServiceLinks: false."
        )
    return _port(setting, setting.text, least=1)


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    """Whether the host is written as this one. A name that merely resolves to a loopback address is not."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return f".{host.lower()}".rstrip(".").endswith((".localhost", ".localhost.localdomain", ".ip6-localhost"))


def _port(setting: Setting, text: str, least: int) -> int:
    if not re.fullmatch("[0-9]{1,5}", text) or not least <= int(text) <= 65535:
        raise setting.error(f"has no valid port: use a number from {least} to 65535.")
    return int(text)


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
