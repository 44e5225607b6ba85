import contextlib
import signal

import pytest

import rpcdist
from rpcdist._launch.environment import hold_port
from tests.programs import RPCDIST, started


@contextlib.contextmanager
def job_with_a_worker(*options, cwd=None):
    with hold_port() as holder:
        address = f"tcp://127.0.0.1:{holder.getsockname()[1]}?world_size=2"
        with (
            started(*RPCDIST, "worker", "--init-method", address, "--rank", 1, *options, cwd=cwd) as worker,
            rpcdist.init_rpc(rank=0, init_method=address, join_timeout=60),
        ):
            yield worker


def test_a_worker_serves_until_the_job_ends(tmp_path):
    (tmp_path / "model.py").write_text("print('loaded')")
    with job_with_a_worker("--name", "helper", "--import", "model", cwd=tmp_path) as worker:
        assert rpcdist.rpc_sync("helper", divmod, args=(17, 5)) == (3, 2)
        assert worker.stdout.readline() == "loaded\n"
        rpcdist.shutdown()
        assert worker.communicate(timeout=30) == ("", "")
    assert worker.returncode == 0


@pytest.mark.parametrize(
    ("number", "reason"), [(signal.SIGTERM, "SIGTERM"), (signal.SIGINT, "KeyboardInterrupt")], ids=["term", "int"]
)
def test_a_signal_ends_it_quietly_and_the_others_hear_why(number, reason):
    with job_with_a_worker() as worker:
        rpcdist.rpc_sync(1, int)
        worker.send_signal(number)
        with pytest.raises(rpcdist.WorkerLostError, match=reason):
            rpcdist.world().barrier(timeout=30)
        assert worker.communicate(timeout=30) == ("", "")
    assert worker.returncode == 128 + number
