"""Passes the secret through a shared file system, for managers that show a job's variables."""

import os
import shlex
import shutil
from pathlib import Path

from kvlaunch.agents.scripts import Scripts
from kvlaunch.errors import LaunchError
from kvlaunch.job import Job


class PrivateFolder:
    def __init__(self, job: Job) -> None:
        self.path = Path.cwd() / f".{job.name}"
        # Each script starts with this, to read the private variables.
        self.prelude = f"#!/bin/sh\n. {shlex.quote(str(self.path / 'private'))}\n"

    def create(self, scripts: Scripts) -> None:
        self.write("private", scripts.private())

    def write(self, name: str, text: str) -> None:
        try:
            self.path.mkdir(mode=0o700, exist_ok=True)
            (self.path / name).touch(mode=0o700)
            (self.path / name).write_bytes(os.fsencode(text))
        except OSError as error:
            raise LaunchError(
                f"cannot write to '{self.path}': {error.strerror}. "
                "Launch from a folder that you can write to, and that every host sees."
            ) from error

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
