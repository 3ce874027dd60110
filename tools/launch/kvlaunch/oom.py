"""Finds out whether a SIGKILL came from the kernel's out-of-memory killer.

The kernel counts its kills, and names the victims only in a log that users may not read. So the
evidence is a counter that rose shortly before the death.
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

# Tests put a tree of their own here.
ROOT = Path("/")

_SAMPLE_SECONDS = 1.0
# The counter rises when the signal is sent, and a large process then takes long to free its memory.
_DYING_SECONDS = 30.0

_IN_GROUP = "probably for lack of memory: the kernel has just killed a process of its cgroup"
_ON_HOST = "perhaps for lack of memory: the kernel has just killed a process of its host"


class OomWatch:
    """For one child, which inherits our control group. Times are `time.monotonic()`."""

    def __init__(self, now: float) -> None:
        self._counter, self._explanation = _find_counter(ROOT)
        self._kills = _read_kills(self._counter)
        self._sampled_at = now
        self._rose_at = -math.inf

    def sample(self, now: float) -> None:
        """Call it while the child runs, so that an old kill is not taken for the child's."""
        if now >= self._sampled_at + _SAMPLE_SECONDS:
            self._read(now)

    def explain_kill(self, now: float) -> str | None:
        self._read(now)
        return f"{self._explanation} for that" if now < self._rose_at + _DYING_SECONDS else None

    def _read(self, now: float) -> None:
        self._sampled_at = now
        if (kills := _read_kills(self._counter)) is not None:
            if self._kills is not None and kills > self._kills:
                self._rose_at = now
            self._kills = kills


@functools.cache
def _find_counter(root: Path) -> tuple[Path, str]:
    """A group's counter is the better evidence. It also counts kills when the host is full."""
    with contextlib.suppress(OSError):
        for counter in _group_counters(root):
            if _read_kills(counter) is not None:
                return counter, _IN_GROUP
    return root / "proc/vmstat", _ON_HOST


def _group_counters(root: Path) -> Iterator[Path]:
    mounts = [line.split() for line in _lines(root / "proc/self/mountinfo")]
    for membership in _lines(root / "proc/self/cgroup"):
        _, controllers, group = membership.split(":", 2)
        for fields in mounts:
            # In a container, what is mounted is only a part of the hierarchy.
            part, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
            if not Path(group).is_relative_to(part):
                continue
            top, below = root / mount_point.lstrip("/"), Path(group).relative_to(part)
            if kind == "cgroup2" and not controllers:
                # Without the memory controller, a group's processes count in its parent.
                yield from (top / each / "memory.events" for each in [below, *below.parents])
            elif kind == "cgroup" and all("memory" in s.split(",") for s in (controllers, options)):
                yield top / below / "memory.oom_control"


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).rstrip("\n").split("\n")


def _read_kills(counter: Path) -> int | None:
    with contextlib.suppress(OSError):
        if found := re.search(rb"^oom_kill (\d+)$", counter.read_bytes(), re.MULTILINE):
            return int(found[1])
    return None
