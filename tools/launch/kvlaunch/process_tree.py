"""Linux's means of keeping hold of every process below this one."""

import contextlib
import ctypes
import os
import signal
import time
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 5.0

_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def adopt_orphans() -> None:
    """Keeps descendants below this process, even those that make themselves daemons."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def signal_when_orphaned(number: signal.Signals, parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def unblock_signals() -> None:
    """Runs in a new child, which would otherwise inherit the launcher's blocked signals."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def reap() -> tuple[dict[int, int], bool]:
    """The exit codes of the children that have ended, by pid, and whether any others remain."""
    codes = {}
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            codes[child[0]] = os.waitstatus_to_exitcode(child[1])
    except ChildProcessError:
        return codes, False
    return codes, True


def terminate(pids: list[int]) -> None:
    send(pids, signal.SIGTERM)
    # A frozen process acts on SIGTERM only once it runs again.
    send(pids, signal.SIGCONT)


def descendants(spared: Collection[int] = ()) -> list[int]:
    """The living processes below this one, parents first, but for `spared` and those below them."""
    return list(_tree(spared))


def is_frozen(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return _stat(pid)[0] == b"T"
    return False


def send(pids: list[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_descendants(spared: Collection[int] = ()) -> list[int]:
    """Returns those that would not die: another user's, or stuck in the kernel."""
    deadline = time.monotonic() + _KILL_SECONDS
    while (living := descendants(spared)) and time.monotonic() < deadline:
        send(living, signal.SIGKILL)
        time.sleep(0.01)
    return living


def kill_family(group: int, mark: str, spared: Collection[int]) -> None:
    """Kills the `descendants` in `group` or with `mark` in their environment, and theirs."""
    deadline = time.monotonic() + _KILL_SECONDS
    # Members are kept, since a dying process loses its environment before it closes its sockets.
    family: list[int] = []
    while time.monotonic() < deadline:
        known = set(family)
        family = []
        for pid, (parent, its_group) in _tree(spared).items():
            if pid in known or parent in family or its_group == group or _has_mark(pid, mark):
                family.append(pid)
        if not family:
            return
        send(family, signal.SIGKILL)
        time.sleep(0.002)


def _tree(spared: Collection[int] = ()) -> dict[int, tuple[int, int]]:
    """The parent and the group of each of `descendants`."""
    children = defaultdict(list)
    lineage = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            fields = _stat(pid)
            parent, group, threads = int(fields[1]), int(fields[2]), int(fields[17])
            if (fields[0] != b"Z" or threads > 1) and pid not in spared:
                children[parent].append(pid)
                lineage[pid] = (parent, group)
    found = children.pop(os.getpid(), [])
    for descendant in found:
        found.extend(children.pop(descendant, []))
    return {pid: lineage[pid] for pid in found}


def _stat(pid: int) -> list[bytes]:
    # The fields follow the program's name, which can itself hold ")".
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _has_mark(pid: int, mark: str) -> bool:
    with contextlib.suppress(OSError):
        return mark.encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return False
