"""The file that tells other programs how to reach a job."""

import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kvlaunch.errors import LaunchError
from kvlaunch.secret import SECRET, SECRET_FILE

_REQUIRED = ("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "DMLC_NUM_WORKER", "DMLC_NUM_SERVER")
_NAMES = (*_REQUIRED, SECRET, SECRET_FILE, "KVSTORE_VAN")
_HEADER = "# How to reach a kvstore job. Keep this file private: it admits its reader.\n"
_BARE = re.compile(r"[A-Za-z0-9_./:,+=@%-]+")
_MAX_BYTES = 1 << 20


class JobFile:
    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        """`environment` is that of any node."""
        self._path = path
        names = [name for name in _NAMES if environment.get(name, "").strip()]
        lines = [_line(name, environment[name]) for name in names]
        self._content = os.fsencode(_HEADER + "".join(lines))

    def write(self) -> None:
        try:
            if os.path.lexists(self._path) and not _is_job_file(self._read()):
                raise LaunchError(
                    f"'{self._path}' exists and is not a job file. "
                    "Remove it, or give --job-file another path."
                )
            self._publish()
        except OSError as error:
            raise LaunchError(
                f"cannot write the job file '{self._path}': {error.strerror}. "
                "Give --job-file a path of your own, in a folder that you can write to."
            ) from error

    def remove(self) -> None:
        """Spares a later job's file, whose port differs for as long as this job holds its own."""
        with contextlib.suppress(OSError):
            if self._read() == self._content:
                self._path.unlink()

    def _publish(self) -> None:
        # mkstemp creates it with mode 0600.
        descriptor, draft = tempfile.mkstemp(prefix=".kvlaunch-", dir=self._path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(self._content)
            os.replace(draft, self._path)
        except BaseException:
            Path(draft).unlink(missing_ok=True)
            raise

    def _read(self) -> bytes:
        """Empty for a link, a folder, a device or a huge file, none of which is a job file."""
        status = self._path.lstat()
        plain = stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_BYTES
        return self._path.read_bytes() if plain else b""


def _line(name: str, value: str) -> str:
    if "'" in value or "\n" in value:
        remedy = f", or put it in a file and set {SECRET_FILE}" if name == SECRET else ""
        raise LaunchError(
            f"{name} has a single quote or a newline, which a job file cannot hold. "
            f"Choose a value without them{remedy}."
        )
    return f"{name}={value}\n" if _BARE.fullmatch(value) else f"{name}='{value}'\n"


def _is_job_file(content: bytes) -> bool:
    lines = os.fsdecode(content).split("\n")
    names = {line.partition("=")[0] for line in lines if line.strip() and line[0] != "#"}
    return set(_REQUIRED) <= names <= set(_NAMES)
