import os
import signal
import socket
import sys
import textwrap

import psutil
import pytest

import rpcdist
from tests.programs import finished, started, wait_until_gone


def script(tmp_path, source):
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    return sys.executable, tmp_path / "script.py"


def test_the_life_of_a_cluster(capsys, monkeypatch):
    monkeypatch.setenv("DROPPED", "yes")
    with rpcdist.LocalCluster(3, env={"ADDED": 5, "DROPPED": None}) as cluster:
        assert list(rpcdist.run_on_all(os.getpid).values()) == cluster.pids
        assert [rpcdist.rpc_sync(1, os.getenv, args=(name,)) for name in ("ADDED", "DROPPED")] == ["5", None]
        assert not {"ADDED", "RANK", "MASTER_PORT"} & {*os.environ}
        assert repr(cluster) == f"<rpcdist.LocalCluster of 3 ranks at {cluster.address}: all live>"
        with pytest.raises(rpcdist.RpcdistError, match="close the earlier LocalCluster"):
            rpcdist.LocalCluster(2)
        with pytest.raises(ValueError, match="timeout"):
            cluster.close(timeout=-1)

        with pytest.raises(rpcdist.WorkerLostError):
            rpcdist.rpc_sync(2, os._exit, args=(7,))
        os.waitid(os.P_PID, cluster.pids[2], os.WEXITED | os.WNOWAIT)
        assert repr(cluster).endswith(": worker2 exited with status 7>")

        rpcdist.rpc_sync(1, os.write, args=(2, b"not text: \xff\n"))
        rpcdist.rpc_async(1, print, args=("d\u00e9j\u00e0", "vu"), kwargs={"end": ""})
    assert capsys.readouterr() == ("[rank 1] d\u00e9j\u00e0 vu\n", "[rank 1] not text: \ufffd\n")
    assert repr(cluster) == "<rpcdist.LocalCluster of 3 ranks, closed>"
    assert not rpcdist.is_initialized()
    assert not any(map(psutil.pid_exists, cluster.pids[1:]))


def test_an_exception_does_not_wait_for_calls_in_flight(capsys):
    with pytest.raises(KeyError), rpcdist.LocalCluster(2) as cluster:
        call = rpcdist.rpc_async(1, signal.pause, timeout=3600)
        raise KeyError
    with pytest.raises(rpcdist.RpcdistError):
        call.wait(30)
    assert not psutil.pid_exists(cluster.pids[1])
    assert capsys.readouterr() == ("", "")


def test_init_rpc_in_a_cluster_says_that_it_is_in_a_job_already():
    with rpcdist.LocalCluster(1), pytest.raises(rpcdist.RpcdistError, match="already worker0"):
        rpcdist.init_rpc()


@pytest.mark.slow
def test_a_close_that_times_out_still_ends_the_workers():
    with rpcdist.LocalCluster(2) as cluster:
        os.kill(cluster.pids[1], signal.SIGSTOP)
        with pytest.raises(rpcdist.RpcTimeoutError, match="worker1"):
            cluster.close(timeout=0.1)
        assert not psutil.pid_exists(cluster.pids[1])


def test_shutdown_makes_room_for_another_which_the_first_cannot_close():
    with rpcdist.LocalCluster(1) as first:
        rpcdist.shutdown()
        with rpcdist.LocalCluster(1):
            first.close()
            assert rpcdist.rpc_sync(0, abs, args=(-2,)) == 2


def test_a_worker_that_cannot_start_is_reported_at_once(capsys):
    with pytest.raises(rpcdist.RendezvousError, match="did not start: worker1 exited with status 1"):
        rpcdist.LocalCluster(2, env={"PYTHONHASHSEED": "no"}, join_timeout=3600)
    assert "PYTHONHASHSEED" in capsys.readouterr().err
    assert not rpcdist.is_initialized()


@pytest.mark.parametrize(
    ("n", "options"),
    [(0, {}), ("2", {}), (True, {}), (2, {"rpc_timeout": -1}), (2, {"env": {"RPCDIST_TRANSPORT": "post"}})],
)
def test_bad_arguments_start_nothing(n, options):
    with pytest.raises(rpcdist.ConfigError):
        rpcdist.LocalCluster(n, **options)


def test_a_script_needs_no_guard_and_no_close(tmp_path):
    (tmp_path / "neighbour.py").write_text("def greeting(): return 'hello'")
    source = """
    import dataclasses, os, sys
    import neighbour, rpcdist

    print("started", flush=True)
    rpcdist.LocalCluster(2)

    @dataclasses.dataclass
    class Reply:
        text: str

    def answer():
        return Reply(neighbour.greeting())

    if (fork := os.fork()) == 0:
        sys.exit()  # its exit handlers must leave the cluster alone
    os.waitpid(fork, 0)
    assert rpcdist.rpc_sync(1, answer) == Reply("hello")
    rpcdist.rpc_sync(1, print, args=("last words",))
    """
    outcome = finished(sys.executable, "-Wignore::DeprecationWarning", script(tmp_path, source)[1])
    assert (outcome.stdout, outcome.stderr) == ("started\n[rank 1] last words\n", "")


def test_ctrl_c_leaves_the_cluster_usable_and_a_killed_parent_leaves_no_orphan(tmp_path):
    source = """
    import time, rpcdist

    def hang():
        print("hanging")
        time.sleep(600)

    rpcdist.LocalCluster(2)
    try:
        rpcdist.rpc_sync(1, hang)
    except KeyboardInterrupt:
        print(rpcdist.rpc_sync(1, abs, args=(-5,)), flush=True)
    time.sleep(600)
    """
    with started(*script(tmp_path, source), process_group=0) as parent:
        assert parent.stdout.readline() == "[rank 1] hanging\n"
        os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
        assert parent.stdout.readline() == "5\n"
        family = psutil.Process(parent.pid).children()
        next(child for child in family if child.environ().get("RANK") == "1").suspend()
    wait_until_gone(family)


def test_the_address_answers_once_the_first_port_is_left_to_torch(monkeypatch):
    monkeypatch.setattr("rpcdist._membership.bootstrap.discovery.torch_may_want_port", lambda: True)
    with rpcdist.LocalCluster(1) as cluster:
        status = finished(sys.executable, "-m", "rpcdist", "status", "--coordinator", cluster.address)
        assert "worker0" in status.stdout
        socket.create_connection(cluster.address.split(":")).close()
