"""The job's shared secret. No error here may show it."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

from rpcdist._base.config.environment import Environment
from rpcdist._base.errors import ConfigError

_MAX_FILE_BYTES = 65536


def find_token(environment: Environment, token: str | bytes | None) -> bytes:
    if token is not None:
        if not isinstance(token, str | bytes) or not token:
            raise ConfigError("token must be a str or bytes that is not empty.", variables=["token"])
        return _encode(token) if isinstance(token, str) else token
    if given := environment.get("RPCDIST_TOKEN"):
        return _encode(given.text)
    if given := environment.get("RPCDIST_TOKEN_FILE"):
        try:
            return _read(Path(given.text).expanduser())
        except (OSError, ValueError, RuntimeError) as error:
            raise given.error(f"is not usable ({error}): point it at a file that holds the secret.") from None
    try:
        return _default_token(_default_path(environment))
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"The default token file is not usable ({error}). Mend it, or set RPCDIST_TOKEN or "
            "RPCDIST_TOKEN_FILE to the same secret for every worker.",
            variables=["RPCDIST_TOKEN", "RPCDIST_TOKEN_FILE"],
        ) from None


def token_origin(environment: Environment, token: str | bytes | None) -> str:
    """Return the argument, variable or path from which `find_token` takes the token."""
    if token is not None:
        return "token"
    if environment.get("RPCDIST_TOKEN"):
        return "RPCDIST_TOKEN"
    return str(environment.get("RPCDIST_TOKEN_FILE") or _default_path(environment))


def token_for_local_job(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variable to add for a launcher's ranks: a new secret, if no default token file can be made."""
    environment = Environment(environ)
    try:
        find_token(environment, None)
    except ConfigError:
        if not environment.get("RPCDIST_TOKEN_FILE") and not os.path.exists(environment.user_directory() / "token"):
            return {"RPCDIST_TOKEN": secrets.token_hex(32)}
    return {}


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {_MAX_FILE_BYTES} bytes")
    token = content.removeprefix(b"\xef\xbb\xbf").strip()  # editors add byte order marks and line ends
    if not token:
        raise ValueError(f"{path} is empty")
    return token


def _default_path(environment: Environment) -> Path:
    directory = environment.user_directory()
    if directory.parts[0] == "~":
        raise ValueError("this user has no home directory")
    return directory / "token"


def _default_token(path: Path) -> bytes:
    if not path.exists():
        _create(path)
    if path.stat().st_mode & 0o077:
        raise ValueError(f"other users have access to it; run: chmod 600 {path}")
    return _read(path)


def _create(path: Path) -> None:
    # Ranks race to create the file. A hard link is atomic and, unlike a rename, never replaces the first one.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".token-") as draft:
        draft.write(secrets.token_hex(32).encode() + b"\n")
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
