import os
import subprocess

import pytest

from rpcdist._base.config import Address
from rpcdist._coordinator.protocol import local_discovery
from rpcdist.testing import requires

pytestmark = requires("shm")

ADDRESS = Address("::1", 7)


@pytest.fixture
def first_port():
    return 100_000 + os.getpid()  # which no coordinator on this machine has


def test_it_is_found_while_it_lasts(first_port):
    with local_discovery.beacon(ADDRESS, first_port):
        assert local_discovery.local_coordinators(first_port) == [ADDRESS]
        assert ADDRESS in local_discovery.local_coordinators()
        assert local_discovery.local_coordinators(first_port + 10**8) == []
    assert local_discovery.local_coordinators(first_port) == []


def test_another_users_is_not_asked(first_port, monkeypatch):
    somebody_else = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: somebody_else)
    with local_discovery.beacon(ADDRESS, first_port):
        assert local_discovery.local_coordinators(first_port) == []


def test_a_child_that_inherited_it_is_no_coordinator(first_port):
    with local_discovery.beacon(ADDRESS, first_port):
        held = [int(fd) for fd in os.listdir("/proc/self/fd") if "memfd:" in os.path.realpath(f"/proc/self/fd/{fd}")]
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=held)
    with child:
        assert held and local_discovery.local_coordinators(first_port) == []
