"""One run of a node's command, on this machine or another."""

import re
import signal
import time
from abc import ABC, abstractmethod

from kvlaunch.clues import Clues
from kvlaunch.task import Task

# What ssh exits with when it loses a host.
_LOST_STATUS = 255


class Life(ABC):
    def __init__(self, task: Task) -> None:
        self.node = task.node
        self.task = task
        self.clues = Clues(task.node)
        self.started_at = time.monotonic()
        self.exited_at: float | None = None
        # None while it runs, and -N if signal N killed it.
        self.code: int | None = None
        # Why, if it vanished without an exit status.
        self.loss: str | None = None
        # The evidence, if it seems to have been killed for lack of memory.
        self.out_of_memory: str | None = None
        # Whether it was still running when the launcher stopped the job.
        self.stopped = False

    @property
    def fatal_signal(self) -> int | None:
        return -self.code if self.code and self.code < 0 else None

    @property
    def was_taken(self) -> bool:
        """Whether it ended by no choice of its own."""
        return self.fatal_signal is not None or self.loss is not None

    @property
    def seems_signalled(self) -> bool:
        """Whether its status is what a shell exits with when a signal has killed its child."""
        return (self.code or 0) - 128 in signal.valid_signals()

    def fate(self) -> str:
        if self.loss:
            return f"was lost: {self.loss}"
        if number := self.fatal_signal:
            end = f"was killed by signal {number} ({signal.strsignal(number)})"
        else:
            end = f"{'was fenced and ' if self.clues.fenced else ''}exited with status {self.code}"
        return f"{end}, {self.out_of_memory}" if self.out_of_memory else end

    def mark_exited(self, code: int) -> None:
        self.code = code
        self.exited_at = time.monotonic()

    def mark_lost(self, reason: str) -> None:
        self.loss = reason
        self.mark_exited(_LOST_STATUS)

    @abstractmethod
    def last_lines(self) -> list[str]: ...

    def last_words(self, pattern: re.Pattern[str]) -> list[str]:
        return [line for line in self.last_lines() if pattern.search(line)]

    def is_frozen(self) -> bool:
        return False

    def catch_up(self) -> None:  # noqa: B027
        """Brings `clues` up to date."""

    def close_output(self) -> None:  # noqa: B027
        """Relays what is left of its output."""
