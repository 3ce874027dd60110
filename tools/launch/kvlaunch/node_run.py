"""One run of a node's command, on this machine or another."""

import signal
import time

from kvlaunch.child import Child
from kvlaunch.job import Task
from kvlaunch.log_events import LogEvents

# What ssh exits with when it loses a host.
_LOST_STATUS = 255


class NodeRun:
    """A fleet makes one for each start of a node, and marks its end."""

    def __init__(self, task: Task) -> None:
        self.node = task.node
        self.task = task
        self.events = LogEvents(task.node)
        self.started_at = time.monotonic()
        self.exited_at: float | None = None
        # None while it runs, and -N if signal N killed it.
        self.code: int | None = None
        # The reason, if it vanished without an exit status.
        self.loss: str | None = None
        # The evidence, if it seems to have been killed for lack of memory.
        self.out_of_memory: str | None = None
        # Whether the node has had an earlier run.
        self.is_replacement = False
        # Whether it was still running when the launcher stopped the job.
        self.stopped = False
        # Its last lines and whether it is frozen, as an agent or the cluster has reported them.
        self.reported_lines: list[str] = []
        self.reported_frozen = False
        # Our child whose output is this run's, if there is one.
        self._child: Child | None = None

    @property
    def fatal_signal(self) -> int | None:
        return -self.code if self.code and self.code < 0 else None

    @property
    def was_killed(self) -> bool:
        """Whether a signal, or the loss of its host, ended it."""
        return self.fatal_signal is not None or self.loss is not None

    @property
    def status(self) -> int | None:
        """The exit status of a run that has ended, as the restart policy takes it."""
        return None if self.loss else self.code

    def fate(self) -> str:
        if self.loss:
            return f"was lost: {self.loss}"
        if number := self.fatal_signal:
            end = f"was killed by signal {number} ({signal.strsignal(number)})"
        else:
            end = f"exited with status {self.code}"
        return f"{end}, {self.out_of_memory}" if self.out_of_memory else end

    def mark_exited(self, code: int) -> None:
        self.code = code
        self.exited_at = time.monotonic()

    def mark_lost(self, reason: str) -> None:
        self.loss = reason
        self.mark_exited(_LOST_STATUS)

    def last_lines(self) -> list[str]:
        return (self._child.last_lines() if self._child else []) or self.reported_lines

    def is_frozen(self) -> bool:
        return self.reported_frozen

    def catch_up(self) -> None:
        """Brings `events` up to date."""
        if self._child:
            self._child.catch_up()

    def close_output(self) -> None:
        """Relays what is left of its output."""
        if self._child:
            self._child.close_output()
