"""Jobs on several hosts, which are network namespaces with host names and hosts files of their own."""

import re
import sys
from pathlib import Path

import pytest

from rpcdist.testing import requires
from tests.hosts import Hosts, obstacle, run
from tests.programs import started

pytestmark = pytest.mark.slow

ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


@pytest.fixture
def hosts(request):
    if reason := obstacle():
        pytest.skip(reason)
    with Hosts(getattr(request, "param", 2)) as hosts:
        yield hosts


@pytest.fixture
def start(hosts, launches, tmp_path):
    def start(host, names="", hostname=None, **variables):
        known = tmp_path / f"hosts{host}"
        if not known.exists():
            known.write_text(f"127.0.0.1 localhost\n{names}\n")
        enter = "unshare", "--uts", "sh", "-c", ENTER, "sh", hostname or f"node{host}", str(known)
        launches.start(by=("ip", "netns", "exec", hosts.names[host], *enter, sys.executable), **variables)

    return start


def ip(hosts, host, *steps):
    run("ip", "-n", hosts.names[host], "-batch", "-", stdin="\n".join(steps) + "\n")


def listeners(facts):
    return {host for host, _ in facts["listening"]}


def test_a_name_that_is_loopback_only_on_rank_0s_host(hosts, start, launches):
    for rank, host in enumerate([0, 0, 1]):
        names = f"{hosts.addresses[0] if host else '127.0.1.1'} node0\n127.0.1.1 node1"
        start(host, names, MASTER_ADDR="node0", MASTER_PORT=29500, RANK=rank, WORLD_SIZE=3)
    assert listeners(launches.finish(3)[2]) == {hosts.addresses[1]}


@pytest.mark.parametrize("hostname", [None, "localhost"])
def test_a_file_when_no_host_knows_anothers_name(start, launches, tmp_path, hostname):
    for rank, host in enumerate([0, 1, 0]):
        start(host, f"127.0.1.1 node{host}", hostname, INIT_METHOD=f"file://{tmp_path}/meet?rank={rank}&world_size=3")
    launches.finish(3)
    assert not list(tmp_path.glob("meet*"))


@requires("ipv6")
@pytest.mark.parametrize("master", ["fd77::1", "node0"])
def test_ipv6_only(hosts, start, launches, master):
    for host in range(2):
        ip(hosts, host, "address flush dev eth0", f"address add fd77::{host + 1}/64 dev eth0 nodad")
    for host in range(2):
        names = f"{'fd77::1' if host else '127.0.1.1'} node0"
        start(host, names, MASTER_ADDR=master, MASTER_PORT=29500, RANK=host, WORLD_SIZE=2)
    assert listeners(launches.finish(2)[1]) == {"fd77::2"}


@pytest.mark.parametrize(("interface", "expected"), [("", "10.77.0.2"), ("fast0", "10.88.0.2")])
def test_two_interfaces(hosts, start, launches, interface, expected):
    ip(hosts, 0, f"link add fast0 type veth peer name fast0 netns {hosts.names[1]}")
    for host in range(2):
        ip(hosts, host, f"address add 10.88.0.{host + 1}/24 dev fast0", "link set fast0 up")
    for host in range(2):
        place = {"MASTER_ADDR": hosts.addresses[0], "MASTER_PORT": 29500, "RANK": host, "WORLD_SIZE": 2}
        start(host, RPCDIST_INTERFACE=interface, **place)
    assert listeners(launches.finish(2)[1]) == {expected}


def test_rank_0_behind_nat(hosts, start, launches):
    public = "10.99.0.1"
    rules = f"""table ip nat {{
        chain in {{ type nat hook prerouting priority -100; ip daddr {public} dnat to {hosts.addresses[0]}; }}
    }}
    table ip private {{
        chain in {{ type filter hook input priority 0; iifname "eth0" ct state new ct status ! dnat drop; }}
    }}"""
    run("ip", "netns", "exec", hosts.names[0], "nft", "-f", "-", stdin=rules)
    ip(hosts, 1, f"route add {public} via {hosts.addresses[0]}")
    for host, advertised in enumerate([public, ""]):
        start(host, MASTER_ADDR=public, MASTER_PORT=29500, RANK=host, WORLD_SIZE=2, RPCDIST_ADVERTISE_ADDR=advertised)
    launches.finish(2)


@pytest.mark.parametrize("hosts", [4], indirect=True)
def test_the_pods_of_the_example_manifest(hosts, start, launches):
    manifest = (Path(__file__).parents[2] / "examples/clusters/job.yaml").read_text()
    service, job = re.findall(r"^  name: (\S+)", manifest, re.MULTILINE)
    assert f"subdomain: {service}" in manifest
    (size,) = re.findall(r'name: WORLD_SIZE\s+value: "(\d+)"', manifest)
    assert f"completions: {size}" in manifest
    for index in range(int(size)):
        names = "\n".join(
            f"{hosts.addresses[pod]} {job}-{pod}.{service}.default.svc.cluster.local {job}-{pod}"
            for pod in range(int(size))
        )
        start(index, names, f"{job}-{index}", JOB_COMPLETION_INDEX=index, WORLD_SIZE=size)
    launches.finish(int(size))


TORCH_RPC = """
import os, torch, rpcdist.torch.rpc as rpc
rpc.init_rpc("worker" + os.environ["RANK"])
rpc.shutdown()
"""


@requires("torch")
def test_torch_rpc_names_the_fix_if_only_rank_0_has_localhost(hosts):
    def worker(rank, master, *more):
        variables = f"RANK={rank}", "WORLD_SIZE=2", f"MASTER_ADDR={master}", "MASTER_PORT=29500", *more
        return started("ip", "netns", "exec", hosts.names[rank], "env", *variables, sys.executable, "-c", TORCH_RPC)

    with worker(0, "localhost"), worker(1, hosts.addresses[0]) as other:
        assert re.search("RendezvousError.*only on loopback.*RPCDIST_INTERFACE", str(other.communicate(timeout=60)))
    with worker(0, "localhost", "RPCDIST_INTERFACE=eth0") as first, worker(1, hosts.addresses[0]) as other:
        assert (first.wait(60), other.wait(60)) == (0, 0)
