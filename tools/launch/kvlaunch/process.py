"""A node's run on this machine."""

import signal
import time
from collections.abc import Collection, Mapping

from kvlaunch import process_tree
from kvlaunch.child import Child
from kvlaunch.console import STDERR
from kvlaunch.job import Task
from kvlaunch.node_run import NodeRun
from kvlaunch.oom import OomWatch
from kvlaunch.relay import Relay

# Children inherit this, so it names a daemon's node even after it has left its parent and group.
_NODE_VARIABLE = "KVLAUNCH_NODE"
# The second is how a shell reports that its child was killed.
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)


class Process(NodeRun):
    def __init__(self, task: Task, relay: Relay) -> None:
        """Starts the task."""
        super().__init__(task)
        name = str(task.node)
        environment = task.environment | {_NODE_VARIABLE: name}
        self._oom = OomWatch(self.started_at)
        self._child: Child = Child(
            name, task.command, environment, relay, listeners={STDERR: self.events.scan}
        )
        self.pid = self._child.pid

    def collect(self, codes: Mapping[int, int]) -> bool:
        if not self._child.collect(codes):
            self._oom.sample(time.monotonic())
            return False
        self.mark_exited(codes[self.pid])
        if self.code in _KILLED and not self.stopped:
            self.out_of_memory = self._oom.explain_kill(time.monotonic())
        return True

    def kill_leftovers(self, spared: Collection[int]) -> None:
        """Ends what it started, which could hold its ports against a replacement."""
        process_tree.kill_family(self.pid, f"{_NODE_VARIABLE}={self.node}", spared)

    def is_frozen(self) -> bool:
        return process_tree.is_frozen(self.pid)
