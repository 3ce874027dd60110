"""Tracks which process plays each node, and decides what its exit means for the job.

The supervisor calls it, on the main thread. restart_policy.py has the rule for one node; this
adds what depends on the rest of the job.
"""

import time
from collections.abc import Collection

from kvlaunch.console import Console
from kvlaunch.fleet import Fleet
from kvlaunch.job import SCHEDULER, Node, Recovery, Role, Task, WorkerPolicy
from kvlaunch.log_events import TOO_LATE
from kvlaunch.node_run import NodeRun
from kvlaunch.restart_policy import RestartPolicy, in_seconds

_GOES_ON = "The job goes on without it, and shards may have one copy until a server is added."


class NodeTable:
    """Keeps two processes of a node at most, however often it is restarted."""

    def __init__(self, fleet: Fleet, recovery: Recovery, console: Console) -> None:
        # Each node's newest process, and the one before that.
        self.latest: dict[Node, NodeRun] = {}
        self.replaced: dict[Node, NodeRun] = {}
        # The exits that the job did not survive, in order.
        self.failures: list[NodeRun] = []
        # When to restart each node that is waiting out its delay.
        self.restart_times: dict[Node, float] = {}
        self.unfinished_workers = sum(task.node.role is Role.WORKER for task in fleet.tasks)
        self._recovery = recovery
        self._fleet = fleet
        self._console = console
        self._policies = {
            task.node: RestartPolicy(
                task.node.role.value, recovery.max_restarts, recovery.max_restart_delay
            )
            for task in fleet.tasks
        }
        # The servers that the job goes on without, and since when.
        self._abandoned: dict[Node, float] = {}
        # Workers' failures that stop no other worker, and still decide the exit status.
        self._deferred_failures: list[NodeRun] = []
        self._restarts_allowed = True

    @property
    def scheduler(self) -> NodeRun:
        return self.latest[SCHEDULER]

    @property
    def shrinks(self) -> bool:
        return self._recovery.on_worker_death is WorkerPolicy.SHRINK

    def workers(self) -> list[NodeRun]:
        return [process for node, process in self.latest.items() if node.role is Role.WORKER]

    def running(self, *roles: Role) -> list[NodeRun]:
        runs = self.latest.values()
        return [process for process in runs if process.code is None and process.node.role in roles]

    def failed(self) -> bool:
        return any(not process.stopped for process in self.failures)

    def start(self, task: Task) -> None:
        process = self._fleet.start(task)
        if task.node in self.latest:
            process.is_replacement = True
            self.replaced[task.node] = self.latest[task.node]
        self.latest[task.node] = process

    def end_restarts(self) -> None:
        self._restarts_allowed = False
        self.restart_times.clear()

    def mark_stopped(self) -> None:
        self.failures += self._deferred_failures
        for process in self.running(*Role):
            process.stopped = True
            # Whatever it logs from here on is only a result of our stopping the job.
            process.catch_up()
            process.events.closed = True

    def note_exits(self, exited: list[NodeRun]) -> None:
        for process in exited:
            # An exit can be seen before the scheduler's lines that explain it have been read.
            self.scheduler.catch_up()
            if process.node.role is Role.WORKER and process.code == 0:
                self.unfinished_workers -= 1
        # The order of these exits is unknown, so those that can end the job are judged first.
        exited.sort(key=lambda process: process.was_killed or self._is_recoverable(process))
        for process in exited:
            if process.code != 0:
                self._judge(process)
        if self.latest and not self.failed():
            self._find_stranded()

    def take_due_restarts(self) -> list[Task]:
        due = []
        for node, moment in list(self.restart_times.items()):
            if self._job_has_failed() or self._job_is_over():
                if node.role is Role.WORKER:
                    self.failures.append(self.latest[node])
            elif time.monotonic() >= moment:
                due.append(self.latest[node].task)
            else:
                continue
            del self.restart_times[node]
        return due

    def abandon(self, nodes: Collection[Node], reason: str) -> bool:
        """Gives up on nodes that cannot be started, if the job does not need them."""
        if not nodes or not self._are_dispensable(nodes):
            return False
        for node in nodes:
            self._abandoned[node] = time.monotonic()
            self._fleet.abandon(node)
            if self.latest[node].code is None:
                self.latest[node].mark_lost("it could not be started")
        self._console.say(f"{reason}\n    {_GOES_ON}")
        return True

    def _judge(self, process: NodeRun) -> None:
        """Records what a non-zero exit means."""
        node = process.node
        is_worker = node.role is Role.WORKER
        if process.stopped or self._job_has_failed():
            self.failures.append(process)
        elif (
            is_worker and process.is_replacement and any(map(TOO_LATE.search, process.last_lines()))
        ):
            self.failures.append(self.replaced[node])
        elif is_worker and node in self.scheduler.events.closed_workers:
            # The job has taken it for finished, and gives its rank to no other.
            (self._deferred_failures if self.shrinks else self.failures).append(process)
            if self.shrinks:
                self._survive(process, "It had closed its store, so the job will end as failed.")
        elif is_worker and self.shrinks:
            self._survive(process, "The job goes on without it.")
        elif not self._is_recoverable(process):
            self.failures.append(process)
        elif self._job_is_over():
            if is_worker:
                self.failures.append(process)
            else:
                self._survive(process, "The job is ending, so it is not restarted.")
        else:
            self._restart(process)

    def _restart(self, process: NodeRun) -> None:
        assert process.exited_at
        node = process.node
        delay = self._policies[node].take_restart(
            process.status, process.started_at, process.exited_at, bool(process.out_of_memory)
        )
        if delay is None:
            self._stop_restarting(process)
            return
        if self._fleet.delays_restarts:
            delay = 0.0
        self.restart_times[node] = process.exited_at + delay
        self._survive(process, f"Restarting it{in_seconds(delay)}")

    def _stop_restarting(self, process: NodeRun) -> None:
        node = process.node
        reason = (
            f"{node} is not restarted again: it has used up --max-restarts "
            f"{self._recovery.max_restarts} within an hour. Mend the cause, or raise the limit."
        )
        if self._are_dispensable([node]):
            self._survive(process, "")
            self.abandon([node], reason)
        else:
            self._console.say(reason)
            self.failures.append(process)

    def _find_stranded(self) -> None:
        """Fails a job that waits for a server that was given up, or a worker that came too late."""
        scheduler = self.scheduler
        for node, since in self._abandoned.items():
            if (scheduler.events.waited_to_start_at or 0.0) > since:
                self.failures.append(self.latest[node])
        if scheduler.code == 0 and scheduler.exited_at:
            for process in self.running(Role.WORKER):
                waits = (process.events.waited_to_start_at or 0.0) > scheduler.exited_at
                if waits and process.is_replacement:
                    self.failures.append(self.replaced[process.node])

    def _is_recoverable(self, process: NodeRun) -> bool:
        waits = self._recovery.on_worker_death is WorkerPolicy.WAIT
        if process.node.role is Role.WORKER and not waits:
            return False
        return self._policies[process.node].is_recoverable(process.status)

    def _are_dispensable(self, nodes: Collection[Node]) -> bool:
        """Whether these are servers that have been restarted before, and the job has others.

        Whether any data is lost with them is for the scheduler to say.
        """
        servers = {node for node in self.latest if node.role is Role.SERVER}
        others = servers - set(nodes) - self._abandoned.keys()
        return bool(others) and all(
            node in servers and self._policies[node].has_restarted for node in nodes
        )

    def _job_has_failed(self) -> bool:
        return self.failed() or self.scheduler.events.failed_at is not None

    def _job_is_over(self) -> bool:
        # Under shrink the job can have workers that are not ours.
        finished = not self.shrinks and self.unfinished_workers == 0
        return finished or self.scheduler.code == 0 or not self._restarts_allowed

    def _survive(self, process: NodeRun, sequel: str) -> None:
        self._fleet.clean_up_after(process)
        lines = [f"{process.node} {process.fate()}. {sequel}".rstrip()]
        if process.node.role is Role.SERVER and not process.was_killed:
            # Its error is hard to find in the job's other output.
            lines += process.last_lines()[-1:]
        self._console.say("\n    ".join(lines))
