"""The three files of mutual TLS."""

import base64
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rpcdist._base.config.environment import Environment, Setting
from rpcdist._base.errors import ConfigError

_NAMES = ("RPCDIST_TLS_CERT", "RPCDIST_TLS_KEY", "RPCDIST_TLS_CA")

# The object identifiers of key types, as DER encodes them.
_KEY_TYPES = {
    "RSA": "06092a864886f70d010101",
    "P-256": "06082a8648ce3d030107",
    "P-384": "06052b81040022",
    "P-521": "06052b81040023",
    "Ed25519": "06032b6570",
    "Ed448": "06032b6571",
    "RSA-PSS": "06092a864886f70d01010a",
    "secp256k1": "06052b8104000a",
}
# Python's ssl takes them all, but gRPC's TLS library only these.
_GRPC_SIGNS_WITH = {"RSA", "P-256", "P-384"}
_GRPC_VERIFIES = {*_GRPC_SIGNS_WITH, "P-521", "Ed25519"}


@dataclass(frozen=True, slots=True)
class Tls:
    """Absolute paths of PEM files, which loaded without error when the settings were read."""

    cert: Path
    key: Path
    ca: Path

    def context(self, *, server: bool) -> ssl.SSLContext:
        """Return a context that presents the certificate and requires one signed by the CA, but no host name."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(self.ca)
        context.load_cert_chain(self.cert, self.key, _no_password)
        return context


def find_tls(environment: Environment) -> Tls | None:
    cert, key, ca = given = [environment.get(name) for name in _NAMES]
    if not any(given):
        return None
    if cert is None or key is None or ca is None:
        missing = [name for name, setting in zip(_NAMES, given, strict=True) if setting is None]
        raise ConfigError(
            f"TLS needs all of {', '.join(_NAMES)}:\n" + "\n".join(map(environment.describe_missing, missing)),
            variables=missing,
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    cert_path = _load(cert, context.load_verify_locations, "this worker's certificate")
    tls = Tls(
        cert=cert_path,
        key=_load(
            key,
            lambda path: context.load_cert_chain(cert_path, path, _no_password),
            f"the unencrypted private key of {cert}",
        ),
        ca=_load(ca, context.load_verify_locations, "the certificate of the job's CA"),
    )
    _check_key_type(key, tls.key, b"PRIVATE KEY", _GRPC_SIGNS_WITH)
    _check_key_type(ca, tls.ca, b"CERTIFICATE", _GRPC_VERIFIES)
    return tls


def _check_key_type(setting: Setting, path: Path, label: bytes, usable: set[str]) -> None:
    """Refuse a file whose keys gRPC cannot use. gRPC itself would only say that it cannot bind or connect."""
    blocks = re.findall(rb"-----BEGIN [A-Z ]*%b-----([^-]*)" % label, path.read_bytes())
    der = b"".join(map(base64.b64decode, blocks))
    found = [name for name, identifier in _KEY_TYPES.items() if bytes.fromhex(identifier) in der]
    if found and usable.isdisjoint(found):
        raise setting.error(f"has a key of type {found[0]}, which gRPC's TLS cannot use: use RSA, P-256 or P-384.")


def _load(setting: Setting, load: Callable[[Path], None], content: str) -> Path:
    try:
        path = Path(setting.text).expanduser().absolute()
        load(path)
    except (OSError, ValueError, RuntimeError) as error:
        problem = getattr(error, "reason", None) or getattr(error, "strerror", None) or error
        raise setting.error(f"is not usable ({problem}): point it at a PEM file with {content}.") from None
    return path


def _no_password() -> bytes:
    raise ValueError("it is encrypted")  # OpenSSL would otherwise ask on the terminal
