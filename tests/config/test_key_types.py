"""Each type of key either forms a job, or is refused by name."""

import shutil
import subprocess

import pytest

import rpcdist
from tests.membership.conftest import port  # noqa: F401

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")

CURVES = ("P-256", "P-384", "P-521", "secp256k1")


@pytest.fixture
def join_with(tmp_path, monkeypatch, port):  # noqa: F811
    def make(name, key_type, options):
        key = f"ec -pkeyopt ec_paramgen_curve:{key_type}" if key_type in CURVES else key_type
        command = (
            f"openssl req -x509 -nodes -newkey {key} -subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        )
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)

    def join_with(own, ca):
        make("ca", ca, "-addext keyUsage=critical,keyCertSign")
        make("own", own, "-addext subjectAltName=DNS:own -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key")
        for variable, name in (("CERT", "own.pem"), ("KEY", "own.key"), ("CA", "ca.pem")):
            monkeypatch.setenv(f"RPCDIST_TLS_{variable}", str(tmp_path / name))
        monkeypatch.setenv("RPCDIST_TRANSPORT", "tcp")
        return rpcdist.init_rpc(init_method=f"tcp://127.0.0.1:{port}", rank=0, world_size=1, join_timeout=20)

    return join_with


@pytest.mark.parametrize(("own", "ca"), [("RSA", "Ed25519"), ("P-384", "P-521")])
def test_usable_types_work(join_with, own, ca):
    with join_with(own, ca):
        assert rpcdist.rpc_sync(0, abs, (-1,)) == 1


@pytest.mark.parametrize(
    ("variable", "key_type"),
    [
        *(("RPCDIST_TLS_KEY", name) for name in ("P-521", "Ed25519", "Ed448", "RSA-PSS", "secp256k1")),
        *(("RPCDIST_TLS_CA", name) for name in ("Ed448", "RSA-PSS", "secp256k1")),
    ],
)
def test_other_types_are_named(join_with, variable, key_type):
    with pytest.raises(rpcdist.ConfigError, match=f"{variable}=.* type {key_type}, "):
        join_with(*((key_type, "P-256") if variable.endswith("KEY") else ("P-256", key_type)))
