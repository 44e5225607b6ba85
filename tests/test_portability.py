"""Nothing Linux-only is needed to import rpcdist, or to run it over TCP.

Each process here starts with Python's Linux-only names removed, and is refused /proc, /sys and abstract sockets. That
says nothing of compiled dependencies, or of calls that other systems have but treat differently.
"""

import multiprocessing
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rpcdist
from rpcdist.testing import Ranks

ROOT = Path(__file__).parents[1]  # the ranks import this module, and tests.programs needs psutil's Linux build

SITECUSTOMIZE = r"""
import errno, fcntl, importlib, mmap, os, re, resource, select, selectors, signal, socket, sys, time

LINUX_ONLY = {
    os: "memfd_create|MFD_.*|eventfd.*|EFD_.*|timerfd.*|pidfd_open|P_PIDFD|sched_(?!yield|get_priority).*|pipe2|splice"
    "|copy_file_range|posix_fa.*|fdatasync|getrandom|.*xattr|[gs]etres[ug]id|waitid|setns|unshare"
    "|O_(DIRECT|NOATIME|PATH|TMPFILE)",
    select: "epoll|EPOLL.*|POLLRDHUP",
    socket: "MSG_(CMSG_CLOEXEC|NOSIGNAL|MORE|ERRQUEUE|FASTOPEN)|SOCK_(NONBLOCK|CLOEXEC)|SCM_CREDENTIALS"
    "|SO_(PEERCRED|PASSCRED|DOMAIN|PROTOCOL|BINDTODEVICE|PRIORITY|MARK)|AF_(NETLINK|PACKET)"
    "|TCP_(CORK|QUICKACK|KEEPIDLE|USER_TIMEOUT|INFO|CONGESTION|DEFER_ACCEPT)",
    signal: "pidfd_send_signal|sigtimedwait|sigwaitinfo|SIGRT.*|SIGPWR",
    resource: "prlimit|RUSAGE_THREAD",
    fcntl: "F_[GS]ETPIPE_SZ|F_.*SEAL.*|F_OFD_.*",
    mmap: "MAP_POPULATE|MADV_(HUGEPAGE|DONTFORK|REMOVE)",
    time: "CLOCK_BOOTTIME|pthread_getcpuclockid",
}
for module, pattern in LINUX_ONLY.items():
    for name in list(vars(module)):
        if re.fullmatch(pattern, name):
            delattr(module, name)
importlib.reload(selectors)  # it has chosen epoll already


def refuse_linux_path(path):
    if isinstance(path, str | bytes | os.PathLike) and re.match(r"/(proc|sys|dev/shm)\b|\0", os.fsdecode(path)):
        raise FileNotFoundError(errno.ENOENT, "only Linux has this", path)


def audit(event, args):
    if event in ("open", "os.listdir", "os.scandir"):
        refuse_linux_path(args[0])
    elif event in ("socket.bind", "socket.connect"):
        refuse_linux_path(args[1])


def guarded(function):  # these raise no audit event
    def guard(path, *args, **kwargs):
        refuse_linux_path(path)
        return function(path, *args, **kwargs)

    return guard


sys.addaudithook(audit)
os.stat, os.lstat, os.readlink = map(guarded, (os.stat, os.lstat, os.readlink))
"""

ARRAY = np.arange(400_000)  # several chunks


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    directory = tmp_path_factory.mktemp("elsewhere")
    (directory / "sitecustomize.py").write_text(SITECUSTOMIZE)
    return {"PYTHONPATH": f"{directory}{os.pathsep}{ROOT}"}


@pytest.fixture(scope="module")
def ranks(elsewhere):
    with Ranks(3, env=elsewhere) as ranks:
        yield ranks


def find_linux_gone():
    assert not hasattr(os, "sched_getaffinity") and not hasattr(select, "epoll")
    assert not hasattr(socket, "MSG_CMSG_CLOEXEC") and not hasattr(socket, "SOCK_NONBLOCK")
    for look in (open, os.stat, os.listdir):
        with pytest.raises(FileNotFoundError):
            look("/proc/self")
    assert "memfd_create" in rpcdist.capabilities()["shm"].reason


def test_the_ranks_lack_what_only_linux_has(ranks):
    ranks.run(find_linux_gone)


async def double(x):
    return 2 * x


def make_calls():
    for peer in rpcdist.workers():
        for x in (ARRAY[:3], ARRAY):
            assert np.array_equal(rpcdist.rpc_sync(peer, np.negative, (x,)), -x)
            assert np.array_equal(rpcdist.rpc_async(peer, double, (x,)).wait(), 2 * x)
            assert np.array_equal(rpcdist.remote(peer, np.add, (x, 1)).to_here(), x + 1)
    return rpcdist.store().add("ranks", 1)


def test_calls_references_and_the_store(ranks):
    assert sorted(ranks.run(make_calls)) == [1, 2, 3]


def run_collectives():
    g = rpcdist.world()
    assert g.all_gather(g.rank) == [0, 1, 2]
    assert np.array_equal(g.all_reduce(ARRAY * g.rank), ARRAY * 3)
    assert np.array_equal(g.aio.broadcast(ARRAY if g.rank == 1 else None, root=1).wait(), ARRAY)
    assert np.array_equal(g.sendrecv(ARRAY + g.rank, (g.rank + 1) % 3, (g.rank - 1) % 3), ARRAY + (g.rank - 1) % 3)
    assert g.split(g.rank % 2).all_reduce(1) == 2 - g.rank % 2


def test_collectives(ranks):
    ranks.run(run_collectives)


def fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(rpcdist.is_initialized) is False


def test_a_fork_leaves_the_job_alone(ranks):
    ranks.run(fork)
    ranks.run(run_collectives)


def lose_the_coordinators_host():
    world = rpcdist.world()
    if world.rank == 0:
        os._exit(1)
    with pytest.raises(rpcdist.WorkerLostError):
        world.recv(0)
    return world.shrink().all_gather(world.rank)


def test_a_job_outlives_rank_0(elsewhere):
    with Ranks(3, env=elsewhere) as ranks:
        ranks.run(run_collectives)
        assert ranks.run(lose_the_coordinators_host, dying=[0]) == [None, [1, 2], [1, 2]]


def lines_from_python(*arguments, env):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_a_local_cluster(elsewhere):
    lines = lines_from_python(ROOT / "examples/hello.py", env=elsewhere)
    assert lines == ["1024", "499999500000", "{0: 3, 1: 3, 2: 3}"]


def test_the_launcher(elsewhere, tmp_path):
    (tmp_path / "job.py").write_text("import rpcdist\nwith rpcdist.init_rpc(): print(rpcdist.world().all_reduce(2))")
    lines = lines_from_python("-m", "rpcdist", "run", "-n", "2", tmp_path / "job.py", env=elsewhere)
    assert sorted(lines) == ["[rank 0] 4", "[rank 1] 4"]
