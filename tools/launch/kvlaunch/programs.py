"""Finds a job's programs and plug-ins, so that a mistake shows before anything starts."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from kvlaunch.errors import CANNOT_RUN, NOT_FOUND, LaunchError
from kvlaunch.job import Job, Role


def check_commands(job: Job, *roles: Role) -> None:
    for role in roles:
        check_command(job.groups[role].command[0])


def check_command(name: str) -> None:
    if shutil.which(name):
        return
    if os.sep not in name:
        if os.path.isfile(name):
            remedy = f"To run the file in this folder, write {shlex.quote('./' + name)}."
        elif " " in name:
            remedy = "No shell splits it: leave out the quotes, or put `sh -c` in front."
        else:
            remedy = "Check the spelling, or give its path."
        raise LaunchError(f"the command '{name}' is not on PATH. {remedy}", NOT_FOUND)
    if not os.path.exists(name):
        raise LaunchError(f"the command '{name}' does not exist. Check the path.", NOT_FOUND)
    if os.path.isdir(name):
        raise LaunchError(f"the command '{name}' is a folder. Name a program.", CANNOT_RUN)
    raise LaunchError(
        f"the command '{name}' is not executable. "
        f"Run `chmod +x {shlex.quote(name)}`, or put its interpreter in front.",
        CANNOT_RUN,
    )


def kvstored_command(plugins: list[str], in_image: bool) -> list[str]:
    paths = [_plugin_in_image(name) if in_image else _find_plugin(name) for name in plugins]
    flags = ["--plugin=" + ",".join(paths)] if plugins else []
    return ["kvstored" if in_image else _find_kvstored(), *flags]


def kvlaunch_command(in_image: bool) -> list[str]:
    return ["kvlaunch"] if in_image else [sys.executable, str(Path(sys.argv[0]).resolve())]


def _find_kvstored() -> str:
    folder = Path(sys.argv[0]).resolve().parent
    path = shutil.which(folder / "kvstored") or shutil.which("kvstored")
    if not path:
        raise LaunchError(
            f"kvstored is neither in {folder} nor on PATH. Install it in either place, "
            "or pass --same-command if your program plays every role.",
            NOT_FOUND,
        )
    return str(path)


def _plugin_in_image(name: str) -> str:
    if name.startswith("~"):
        raise LaunchError(
            f"the plug-in '{name}' is in an image, whose home is unknown. Give its whole path."
        )
    return name


def _find_plugin(name: str) -> str:
    # The dynamic loader would look for a bare name everywhere but in this folder.
    path = str(Path(os.path.expanduser(name)).absolute())
    if not os.path.isfile(path):
        raise LaunchError(
            f"the plug-in '{name}' is not a file. Give --plugin the path of a shared library."
        )
    if "," in path:
        raise LaunchError(
            f"the plug-in's path '{path}' has a comma, at which kvstored would split it. "
            "Move or link the file to a path without one."
        )
    return path
