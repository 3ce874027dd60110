"""Says which process made a job fail."""

import signal

from kvlaunch.job import Role
from kvlaunch.process import Process


def find_culprit(exited: list[Process]) -> Process:
    """`exited` is in order of exit, and holds a process that failed by itself.

    Order alone misleads: nodes that only learn of a failure often exit before its cause does.
    """
    failed = [process for process in exited if process.code != 0]
    accused = [process.accused for process in exited if process.node.role is Role.SCHEDULER]
    by_themselves = [process for process in failed if not process.stopped]
    return [
        *(process for process in failed if process.node in accused),
        *(process for process in by_themselves if _fatal_signal(process)),
        *by_themselves,
    ][0]


def exit_status(culprit: Process) -> int:
    assert culprit.code
    return culprit.code if culprit.code > 0 else 128 - culprit.code


def describe(culprit: Process) -> str:
    if culprit.stopped:
        fate = "made the job fail, and had to be stopped"
    elif number := _fatal_signal(culprit):
        fate = f"was killed by signal {number} ({signal.strsignal(number)})"
    else:
        fate = f"exited with status {culprit.code}"
    if lines := culprit.last_lines():
        return "\n    ".join([f"{culprit.node} {fate}. Its last lines:", *lines])
    return f"{culprit.node} {fate}. It printed nothing."


def _fatal_signal(process: Process) -> int | None:
    return -process.code if process.code and process.code < 0 else None
