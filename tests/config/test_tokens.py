import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rpcdist._base.config import load_config
from rpcdist._base.errors import ConfigError


@pytest.fixture
def load(tmp_path):
    def load(**variables):
        environ = {"HOME": str(tmp_path), **variables}
        return load_config(init_method="tcp://node1:7?rank=0&world_size=1", environ=environ)

    return load


def test_racing_ranks_agree_on_a_private_default(load, tmp_path):
    barrier = threading.Barrier(8)

    def race(_):
        barrier.wait()
        return load().token

    with ThreadPoolExecutor(8) as pool:
        (token,) = set(pool.map(race, range(8)))
    (path,) = (tmp_path / ".config/rpcdist").iterdir()
    assert path.read_bytes().strip() == token
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_xdg_config_home(load, tmp_path):
    assert load(XDG_CONFIG_HOME=str(tmp_path / "x")).token in (tmp_path / "x/rpcdist/token").read_bytes()


def test_a_default_that_others_can_read_is_refused(load, tmp_path):
    load()
    (tmp_path / ".config/rpcdist/token").chmod(0o644)
    with pytest.raises(ConfigError, match="chmod 600"):
        load()


def test_a_file_and_a_variable_give_the_same_token(load, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfhunter2\r\n")
    config = load(RPCDIST_TOKEN_FILE=str(tmp_path / "token"))
    assert config.token == load(RPCDIST_TOKEN="hunter2").token == b"hunter2"
    assert "hunter2" not in repr(config)
    assert not (tmp_path / ".config").exists()


@pytest.mark.parametrize("name", ["absent", "empty", "."])
def test_an_unusable_file(load, tmp_path, name):
    (tmp_path / "empty").write_text("\n")
    with pytest.raises(ConfigError, match="RPCDIST_TOKEN_FILE"):
        load(RPCDIST_TOKEN_FILE=str(tmp_path / name))
