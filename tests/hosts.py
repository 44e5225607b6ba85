"""Several hosts on one machine: network namespaces on a bridge, which has a namespace of its own."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess

_CLONE_NEWNET = 0x40000000


def run(*command, stdin=None):
    subprocess.run(command, input=stdin, check=True, capture_output=True, text=True, timeout=30)


def obstacle():
    """Why hosts cannot be made here, or None."""
    if missing := [tool for tool in ("ip", "nft") if not shutil.which(tool)]:
        return f"needs {' and '.join(missing)}, from iproute2 and nftables"
    try:
        run("unshare", "--net", "--mount", "true")
    except (OSError, subprocess.CalledProcessError):
        return "needs the privilege to make network namespaces"
    return None


class Hosts:
    """Host i has the address 10.77.0.(i+1), and its cable ends in port `p{i}` of the switch's bridge."""

    def __init__(self, n):
        tag = f"rpcdist-{secrets.token_hex(4)}"
        self.switch = f"{tag}-switch"
        self.names = [f"{tag}-{i}" for i in range(n)]
        self.addresses = [f"10.77.0.{i + 1}" for i in range(n)]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for name in (self.switch, *self.names):
                run("ip", "netns", "add", name)
                stack.callback(run, "ip", "netns", "delete", name)
            self.on_switch("link add bridge up type bridge")
            for i, (name, address) in enumerate(zip(self.names, self.addresses, strict=True)):
                self.on_switch(f"link add p{i} up master bridge type veth peer name eth0 netns {name}")
                steps = f"address add {address}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
                run("ip", "-n", name, "-batch", "-", stdin=steps)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    def on_switch(self, *steps):
        run("ip", "-n", self.switch, "-batch", "-", stdin="\n".join(steps) + "\n")

    def limit_rate(self, rate):
        """Slow what each host sends to `rate`, such as "1gbit"."""
        for name in self.names:
            run("tc", "-n", name, *f"qdisc add dev eth0 root tbf rate {rate} burst 1mb latency 200ms".split())

    def cut_off(self, host):
        """Drop the host's packets without a word, as a failed switch does."""
        rules = """table inet cut {
            chain in { type filter hook input priority 0; iifname "eth0" drop; }
            chain out { type filter hook postrouting priority 0; oifname "eth0" drop; }
        }"""
        run("ip", "netns", "exec", self.names[host], "nft", "-f", "-", stdin=rules)

    def reconnect(self, host):
        run("ip", "netns", "exec", self.names[host], "nft", "delete", "table", "inet", "cut")


def move_in(names):
    """Move this rank's main thread, and so the threads that it starts later, to its host."""
    with open(f"/run/netns/{names[int(os.environ['RANK'])]}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")
