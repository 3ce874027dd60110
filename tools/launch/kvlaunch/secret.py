"""The secret that keeps strangers out of a job."""

import os
import secrets
from pathlib import Path

SECRET = "KVSTORE_SECRET"
SECRET_FILE = "KVSTORE_SECRET_FILE"


def secret_variables() -> dict[str, str]:
    """The user's choice, or else a new secret."""
    chosen = {name: text for name in (SECRET, SECRET_FILE) if (text := os.getenv(name, "")).strip()}
    if SECRET_FILE in chosen:
        # Readers and nodes may work in another folder.
        chosen[SECRET_FILE] = str(Path(chosen[SECRET_FILE].strip()).absolute())
    return chosen or {SECRET: secrets.token_hex(32)}
