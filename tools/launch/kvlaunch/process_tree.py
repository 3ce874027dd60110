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


def descendants(spared: Collection[int] = ()) -> list[int]:
    """The living processes below this one, parents first, but for `spared` and those below them."""
    children = defaultdict(list)
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            # The fields follow the program's name, which can itself hold ")".
            fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            state, parent, threads = fields[0], int(fields[1]), int(fields[17])
            if (state != b"Z" or threads > 1) and int(pid) not in spared:
                children[parent].append(int(pid))
    found = children.pop(os.getpid(), [])
    for descendant in found:
        found.extend(children.pop(descendant, []))
    return found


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
