import contextlib
import os
import signal
import textwrap

import psutil
import pytest

import rpcdist
from rpcdist._launch.environment import hold_port
from tests.programs import RPCDIST, finished, started, wait_until_gone

PRELUDE = "import os, signal, subprocess, sys, time\nrank = int(os.environ['RANK'])\n"

# A rank that has a child of its own, which no polite signal ends.
WAITING = """
child = subprocess.Popen(["sh", "-c", "trap '' INT TERM HUP; echo; exec sleep 600"], stdout=subprocess.PIPE)
child.stdout.readline()
def tidy_up(number, frame):
    os.write(1, f"got {signal.Signals(number).name}\\n".encode())
    if "stubborn" not in sys.argv:
        sys.exit()
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, tidy_up)
print("ready")
while True:
    time.sleep(0.1)
"""


@pytest.fixture
def job(tmp_path):
    """Makes the command that runs this source on n ranks."""

    def command(n, source, *options):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(source))
        return *RPCDIST, "run", "-n", n, *options, tmp_path / "job.py"

    return command


@contextlib.contextmanager
def waiting(*command):
    """The launcher of two ranks that are ready. At the end, it and all that it started must be gone."""
    with started(*command) as launcher:
        assert all(launcher.stdout.readline().endswith("ready\n") for _ in range(2))
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert len(family) >= 4
        yield launcher
        launcher.wait(30)
        wait_until_gone(family)


def test_output_is_marked_whole_and_complete(job):
    source = """
    for line in range(2000):
        print(rank, "says", line)
    print(*sys.argv[1:], file=sys.stderr, end="")
    """
    outcome = finished(*job(3, source), "-n", "9", "--", "--help")
    lines = outcome.stdout.splitlines()
    assert len(lines) == 6000
    for rank in range(3):
        own = [line for line in lines if line.startswith(f"[rank {rank}]")]
        assert own == [f"[rank {rank}] {rank} says {line}" for line in range(2000)]
    assert sorted(outcome.stderr.splitlines()) == [f"[rank {rank}] -n 9 -- --help" for rank in range(3)]


def test_a_module_runs_on_the_chosen_port_whatever_job_the_shell_is_in(tmp_path, monkeypatch):
    (tmp_path / "sums.py").write_text(
        "import os, rpcdist\nwith rpcdist.init_rpc() as agent:\n"
        "    print(rpcdist.world().all_reduce(agent.rank + 1), os.environ['MASTER_PORT'])\n"
    )
    stale = {"RANK": "7", "WORLD_SIZE": "8", "RPCDIST_COORDINATOR": "127.0.0.1:1", "RPCDIST_INTERFACE": "absent0"}
    for name, value in {**stale, "TORCHELASTIC_USE_AGENT_STORE": "True"}.items():
        monkeypatch.setenv(name, value)
    with hold_port() as holder:
        port = holder.getsockname()[1]
        outcome = finished(*RPCDIST, "run", "-n", 2, "--port", port, "-m", "sums", cwd=tmp_path)
    assert sorted(outcome.stdout.splitlines()) == [f"[rank 0] 3 {port}", f"[rank 1] 3 {port}"]
    assert outcome.stderr == ""


def test_a_line_without_an_end_shows_while_the_rank_runs(job):
    with started(*job(1, "print('loading', end=''); time.sleep(600)")) as launcher:
        assert launcher.stdout.read(16) == "[rank 0] loading"


def test_a_failing_rank_ends_the_rest_and_gives_the_status(job):
    with waiting(*job(2, WAITING)) as launcher:
        ranks = psutil.Process(launcher.pid).children()
        next(rank for rank in ranks if rank.environ().get("RANK") == "1").kill()
        out, err = launcher.communicate(timeout=30)
    assert launcher.returncode == 128 + signal.SIGKILL
    assert out == "[rank 0] got SIGTERM\n"
    assert err == "rpcdist run: rank 1 was killed by SIGKILL. Ended the 1 still running.\n"


def test_the_cause_is_blamed_though_its_victim_exits_first(job):
    source = """
    import psutil, rpcdist
    try:
        with rpcdist.init_rpc():
            victim = psutil.Process(rpcdist.world().broadcast(os.getpid()))
            if rank == 1:
                sys.exit(3)
            rpcdist.world().barrier()
    finally:
        while rank == 1 and victim.is_running():
            time.sleep(0.01)
        os._exit(3) if rank == 1 else None
    """
    outcome = finished(*job(2, source), status=3)
    assert "[rank 0] rpcdist.WorkerLostError" in outcome.stderr
    assert outcome.stderr.endswith("rpcdist run: rank 1 exited with status 3.\n")


@pytest.mark.slow
def test_keep_going_lets_the_others_finish(job):
    source = "sys.exit(4) if rank else time.sleep(1.5); print('finished')"
    assert finished(*job(2, source, "--keep-going"), status=4).stdout == "[rank 0] finished\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_is_passed_on_and_leaves_no_process(job, number):
    with waiting(*job(2, WAITING)) as launcher:
        launcher.send_signal(number)
        out, err = launcher.communicate(timeout=30)
    assert (launcher.returncode, err) == (128 + number, "")
    assert sorted(out.splitlines()) == [f"[rank {rank}] got {number.name}" for rank in range(2)]


def test_a_second_ctrl_c_kills_ranks_that_ignore_the_first(job):
    with waiting(*job(2, WAITING), "stubborn") as launcher:
        launcher.send_signal(signal.SIGINT)
        assert launcher.stdout.readline().endswith("got SIGINT\n")
        launcher.send_signal(signal.SIGINT)
    assert launcher.returncode == 128 + signal.SIGINT


@pytest.mark.slow
def test_ranks_that_ignore_a_signal_are_killed_in_the_end(job):
    with waiting(*job(2, WAITING), "stubborn") as launcher:
        launcher.terminate()
    assert launcher.returncode == 128 + signal.SIGTERM


def test_a_killed_launcher_leaves_no_process(job):
    with waiting(*job(2, WAITING), "stubborn") as launcher:
        launcher.kill()


def test_a_reader_that_leaves_ends_the_job_quietly(job):
    with started(*job(2, "while True: print(rank); time.sleep(0.01)")) as launcher:
        launcher.stdout.readline()
        launcher.stdout.close()
        assert launcher.stderr.read() == ""
        assert launcher.wait(30) == 128 + signal.SIGPIPE


def test_output_that_cannot_be_written_is_a_failure(job):
    with open(__file__) as read_only:
        outcome = finished(*job(1, "print('result')"), status=1, stdout=read_only)
    assert "Cannot write the ranks' output" in outcome.stderr


def test_more_ranks_than_descriptors_is_a_short_message(job):
    outcome = finished("sh", "-c", 'ulimit -n 32; exec "$@"', "sh", *job(20, "time.sleep(600)"), status=1)
    assert "Too many open files. Try fewer ranks." in outcome.stderr
    assert "Traceback" not in outcome.stderr


@pytest.mark.parametrize("launcher", ["rpcdist run", "LocalCluster"])
def test_a_local_job_needs_no_writable_home(job, monkeypatch, launcher):
    monkeypatch.setenv("HOME", os.devnull)
    if launcher == "LocalCluster":
        with rpcdist.LocalCluster(2):
            assert rpcdist.rpc_sync(1, abs, (-1,)) == 1
    else:
        source = "import rpcdist\nwith rpcdist.init_rpc(): print(rpcdist.world().all_reduce(1))"
        assert sorted(finished(*job(2, source)).stdout.splitlines()) == ["[rank 0] 2", "[rank 1] 2"]


def test_a_token_file_that_others_can_read_is_still_refused(tmp_path):
    path = tmp_path / ".config/rpcdist/token"
    path.parent.mkdir(parents=True)
    path.write_text("secret")
    path.chmod(0o644)
    with pytest.raises(rpcdist.ConfigError, match="chmod 600"):
        rpcdist.LocalCluster(2, env={"HOME": tmp_path})


def test_keep_going_reports_each_failure_as_it_happens(job):
    with waiting(*job(2, WAITING, "--keep-going")) as launcher:
        ranks = {rank.environ().get("RANK"): rank for rank in psutil.Process(launcher.pid).children()}
        for rank, blow in (("1", signal.SIGKILL), ("0", signal.SIGALRM)):
            ranks[rank].send_signal(blow)
            assert launcher.stderr.readline() == f"rpcdist run: rank {rank} was killed by {blow.name}.\n"
        assert launcher.stderr.read() == ""
    assert launcher.returncode == 128 + signal.SIGKILL


def test_a_warning_of_preemption_reaches_the_ranks_and_ends_nothing(job):
    with waiting(*job(2, WAITING, "--grace", "0.1"), "stubborn") as launcher:
        family = psutil.Process(launcher.pid).children(recursive=True)
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            launcher.send_signal(number)
            lines = sorted(launcher.stdout.readline() for _ in range(2))
            assert lines == [f"[rank {rank}] got {number.name}\n" for rank in range(2)]
        assert all(process.status() != psutil.STATUS_ZOMBIE for process in family)
        launcher.terminate()
    assert launcher.returncode == 128 + signal.SIGTERM


@pytest.mark.slow
def test_a_longer_grace_lets_a_checkpoint_finish(job):
    source = WAITING.replace("        sys.exit()", "        time.sleep(6); print('saved'); sys.exit()")
    with waiting(*job(2, source, "--grace", "inf")) as launcher:
        launcher.terminate()
        assert launcher.communicate(timeout=60)[0].count("saved") == 2


@pytest.mark.parametrize("grace", ["-1", "5s", "nan"])
def test_a_bad_grace_is_named(job, grace):
    assert f"--grace={grace!r} is not valid" in finished(*job(1, "", f"--grace={grace}"), status=2).stderr
