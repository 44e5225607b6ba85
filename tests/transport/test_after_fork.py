import contextlib
import multiprocessing
import operator
import os
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import rpcdist
from rpcdist._api import current
from rpcdist.testing import Ranks, requires

release = threading.Event()


def use_everything():
    world = rpcdist.world()
    array = np.arange(300_000)
    for peer in range(world.size):
        assert np.array_equal(rpcdist.rpc_sync(peer, np.negative, (array,)), -array)
        assert np.array_equal(rpcdist.remote(peer, np.negative, (array,)).to_here(), -array)
    assert np.array_equal(world.all_reduce(array), world.size * array)


def connections(pid=None):
    return {(c.laddr, c.raddr) for c in psutil.Process(pid).net_connections("tcp")}


@pytest.fixture(scope="module", params=["auto", "tcp"])
def ranks(request):
    with Ranks(2, env={"RPCDIST_TRANSPORT": request.param}) as ranks:
        ranks.run(use_everything)
        yield ranks


def refuse_everything_in_a_child():
    world = rpcdist.world()
    peer = 1 - world.rank
    rref = rpcdist.remote(peer, list, ("abc",))
    rref.to_here()
    pending = rpcdist.rpc_async(peer, lambda: release.wait(60))
    attempts = [
        lambda: rpcdist.rpc_sync(peer, abs, (1,)),
        lambda: rpcdist.rpc_async(peer, abs, (1,)),
        lambda: rref.rpc_sync().clear(),
        rref.to_here,
        pending.wait,
        world.barrier,
        lambda: world.aio.barrier().wait(),
        lambda: world.send(1, peer),
        lambda: world.recv(peer),
        rpcdist.init_rpc,
    ]

    def child():
        for attempt in attempts:
            with pytest.raises(rpcdist.RpcdistError, match="fork"):
                attempt()
        assert not rpcdist.is_initialized()
        rref.release()
        rpcdist.shutdown()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    world.barrier()
    release.set()
    assert pending.wait()
    assert rref.to_here() == ["a", "b", "c"]


def test_a_child_is_refused_everything_and_the_parent_is_unharmed(ranks):
    ranks.run(refuse_everything_in_a_child)
    ranks.run(use_everything)


def keep_only_the_users_sockets():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        mine = {(server.getsockname(), ()), (client.getsockname(), server.getsockname())}
        assert connections() > mine
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(connections) == mine
        assert os.get_blocking(client.fileno())


def test_a_child_keeps_the_users_sockets_and_none_of_ours(ranks):
    ranks.run(keep_only_the_users_sockets)


def open_files():
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            found.add(os.fstat(descriptor)[1:3])
    return found


def keep_no_ack_socket_open():
    use_everything()
    worker = current.get()
    channels = worker._transport.channels._open.copy()
    sockets = {os.fstat(sock.fileno())[1:3] for channel in channels for sock in channel._path_sockets()}
    assert bool(sockets & open_files()) == worker.peers.is_local(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert not sockets & pool.apply(open_files)


def test_a_child_does_not_hide_from_a_writer_that_its_reader_gave_up(ranks):
    ranks.run(keep_no_ack_socket_open)


def fork_under_load():
    peer = 1 - rpcdist.world().rank
    for _ in range(15):
        futures = [rpcdist.rpc_async(peer, operator.add, (n, 1)) for n in range(200)]
        if not (pid := os.fork()):
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        assert rpcdist.wait_all(futures) == list(range(1, 201))


def test_forks_beside_calls_in_flight_lose_none(ranks):
    ranks.run(fork_under_load)


def load_data():
    from torch.utils.data import DataLoader

    loader = DataLoader(range(20), batch_size=5, num_workers=2, multiprocessing_context="fork")
    assert [rpcdist.rpc_sync(1, sum, (batch.tolist(),)) for batch in loader] == [10, 35, 60, 85]


@requires("torch")
def test_a_data_loader_runs_beside_calls(ranks):
    ranks.run(load_data, on=[0])


def leave_a_child_behind():
    if not (pid := os.fork()):
        signal.pause()
        os._exit(0)
    return pid


@pytest.mark.parametrize("victim", [0, 1])
def test_a_child_that_lives_on_does_not_hide_its_parents_death(victim):
    def notice():
        with pytest.raises(rpcdist.WorkerLostError) as caught:
            rpcdist.world().barrier()
        assert caught.value.worker.id == victim
        assert [worker.id for worker in rpcdist.workers()] == [1 - victim]

    with Ranks(2, env={"RPCDIST_PEER_TIMEOUT": 600}) as ranks:
        ranks.run(use_everything)
        [child] = ranks.run(leave_a_child_behind, on=[victim])
        try:
            os.kill(ranks.pids[victim], signal.SIGKILL)
            ranks.run(notice, dying=[victim])
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)


def test_a_child_may_end_like_any_script(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import os, sys, rpcdist\n"
        "with rpcdist.init_rpc() as agent:\n"
        "    rref = rpcdist.remote(1 - agent.rank, abs, (-3,))\n"
        "    if not (pid := os.fork()):\n"
        "        sys.exit(7)\n"
        "    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), rref.to_here(), rpcdist.world().all_reduce(1))\n"
    )
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-m", "rpcdist", "run", "-n", "2", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout.count("7 3 2")) == (0, 2)
    assert [line for line in done.stderr.splitlines() if "fork()" not in line] == []
