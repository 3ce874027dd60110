"""The secret that keeps strangers out of a job."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from kvlaunch.errors import LaunchError

SECRET = "KVSTORE_SECRET"
SECRET_FILE = "KVSTORE_SECRET_FILE"


def secret_variables() -> dict[str, str]:
    """The user's choice, or else a new secret."""
    chosen = {name: text for name in (SECRET, SECRET_FILE) if (text := os.getenv(name, "")).strip()}
    if SECRET_FILE in chosen:
        # Readers and nodes may work in another folder.
        chosen[SECRET_FILE] = str(Path(os.path.expanduser(chosen[SECRET_FILE].strip())).absolute())
    return chosen or {SECRET: secrets.token_hex(32)}


def read_secret(variables: Mapping[str, str]) -> bytes:
    if text := variables.get(SECRET, "").strip():
        return os.fsencode(text)
    path = variables.get(SECRET_FILE, "")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise LaunchError(
            f"cannot read {SECRET_FILE}, '{path}': {error.strerror}. "
            "Put the file at that path on every host, or unset the variable."
        ) from error
