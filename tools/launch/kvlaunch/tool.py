"""Runs a cluster manager's short commands."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from kvlaunch import process_tree
from kvlaunch.errors import NOT_FOUND, UNAVAILABLE, LaunchError

ANSWER_SECONDS = 30


def require(program: str, remedy: str) -> None:
    if not shutil.which(program):
        raise LaunchError(f"{program} is not on PATH. {remedy}", NOT_FOUND)


def run(command: Sequence[str], input_text: str = "", seconds: float = ANSWER_SECONDS) -> str:
    """Returns its output. Call it only on the main thread, which reaps all children."""
    try:
        result = subprocess.run(
            command,
            input=os.fsencode(input_text),
            capture_output=True,
            timeout=seconds,
            preexec_fn=process_tree.unblock_signals,
        )
        if result.returncode == 0:
            return os.fsdecode(result.stdout)
        said = os.fsdecode(result.stderr or result.stdout).strip()
        problem = f"exited with status {result.returncode}: {said}"
    except subprocess.TimeoutExpired:
        problem = f"did not answer in {seconds:.0f} s. Check that the cluster is up."
    except OSError as error:
        problem = f"cannot run: {error.strerror}. Check that it is installed and on PATH."
    raise LaunchError(f"`{shlex.join(command)}` {problem}", UNAVAILABLE)


def ask(command: Sequence[str]) -> str:
    """Runs a command whose failure does not matter. Returns its output, or "" if it fails."""
    try:
        return run(command)
    except LaunchError:
        return ""


def notify(message: str) -> None:
    """Prints a message at a time when the supervisor's console does not exist."""
    print(f"kvlaunch: {message}", file=sys.stderr, flush=True)
