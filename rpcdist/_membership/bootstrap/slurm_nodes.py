"""Turns Slurm's node names, which may exist only in slurm.conf, into hosts."""

import re
import subprocess
from collections.abc import Sequence

from rpcdist._base.config import Address
from rpcdist._base.sockets import resolve

_SCONTROL_SECONDS = 20.0


def node_hosts(nodes: Sequence[str]) -> list[str] | None:
    """Return each node's name or, if that does not resolve, its NodeAddr. Return None if scontrol fails."""
    unknown = [node for node in nodes if not _resolves(node)]
    if not unknown:  # scontrol asks the cluster's one controller, so it is the last resort
        return list(nodes)
    command = "scontrol", "--oneliner", "show", "node", ",".join(unknown)
    try:
        shown = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, errors="replace", timeout=_SCONTROL_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    addresses = dict(re.findall(r"^NodeName=(\S+).*? NodeAddr=(\S+)", shown, re.MULTILINE))
    return [addresses.get(node, node) for node in nodes]


def _resolves(node: str) -> bool:
    try:
        return bool(resolve(Address(node, 0)))
    except OSError:
        return False
