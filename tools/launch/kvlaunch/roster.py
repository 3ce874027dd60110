"""Which process plays each node, and what its exit means for the job."""

import signal
import time
from collections import defaultdict
from collections.abc import Collection

from kvlaunch import clues
from kvlaunch.console import Console
from kvlaunch.fleet import Fleet
from kvlaunch.job import SCHEDULER, Node, Recovery, Role, WorkerPolicy
from kvlaunch.life import Life
from kvlaunch.restarts import Backoff, RestartLimit, in_seconds
from kvlaunch.task import Task

_FIRST_DELAY_SECONDS = 0.25
_GOES_ON = "The job goes on without it, and shards may have one copy until a server is added."


class Roster:
    """Keeps two processes of a node at most, however often it is restarted."""

    def __init__(self, fleet: Fleet, recovery: Recovery, console: Console) -> None:
        self.latest: dict[Node, Life] = {}
        self.replaced: dict[Node, Life] = {}
        # The exits that the job did not survive, in order.
        self.failures: list[Life] = []
        # When to start each node that is dead for now.
        self.restart_times: dict[Node, float] = {}
        self.unfinished_workers = sum(task.node.role is Role.WORKER for task in fleet.tasks)
        self._recovery = recovery
        self._fleet = fleet
        self._console = console
        self._limits: dict[Node, RestartLimit] = defaultdict(
            lambda: RestartLimit(recovery.max_restarts)
        )
        self._backoffs: dict[Node, Backoff] = defaultdict(
            lambda: Backoff(_FIRST_DELAY_SECONDS, recovery.max_restart_delay)
        )
        self._restarted: set[Node] = set()
        # The servers that the job goes on without, and since when.
        self._abandoned: dict[Node, float] = {}
        # Workers' failures that stop no other worker, and still decide the exit status.
        self._deferred_failures: list[Life] = []
        self._restarts_allowed = True

    @property
    def scheduler(self) -> Life:
        return self.latest[SCHEDULER]

    @property
    def shrinks(self) -> bool:
        return self._recovery.on_worker_death is WorkerPolicy.SHRINK

    def workers(self) -> list[Life]:
        return [process for node, process in self.latest.items() if node.role is Role.WORKER]

    def running(self, *roles: Role) -> list[Life]:
        lives = self.latest.values()
        return [process for process in lives if process.code is None and process.node.role in roles]

    def failed(self) -> bool:
        return any(not process.stopped for process in self.failures)

    def start(self, task: Task) -> None:
        process = self._fleet.start(task)
        if task.node in self.latest:
            self.replaced[task.node] = self.latest[task.node]
        self.latest[task.node] = process

    def end_restarts(self) -> None:
        self._restarts_allowed = False
        self.restart_times.clear()

    def mark_stopped(self) -> None:
        self.failures += self._deferred_failures
        for process in self.running(*Role):
            process.stopped = True
            # What it says from now on is about our stopping the job.
            process.catch_up()
            process.clues.close()

    def note_exits(self, exited: list[Life]) -> None:
        for process in exited:
            # An exit can be heard before the lines that explain it.
            self.scheduler.catch_up()
            if process.node.role is Role.WORKER and process.code == 0:
                self.unfinished_workers -= 1
        # Their order is unknown, so those that can end the job go before those that need not.
        exited.sort(key=lambda process: process.was_taken or process.clues.fenced)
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

    def _judge(self, process: Life) -> None:
        """Records what a non-zero exit means."""
        node = process.node
        is_worker = node.role is Role.WORKER
        if process.stopped or self._job_has_failed():
            self.failures.append(process)
        elif is_worker and node in self.replaced and process.last_words(clues.TOO_LATE):
            self.failures.append(self.replaced[node])
        elif is_worker and node in self.scheduler.clues.closed_workers:
            # The job has taken it for finished, and gives its rank to no other.
            (self._deferred_failures if self.shrinks else self.failures).append(process)
            if self.shrinks:
                self._survive(process, "It had closed its store, so the job will end as failed.")
        elif is_worker and self.shrinks:
            self._survive(process, "The job goes on without it.")
        elif not self._replaceable(process):
            self.failures.append(process)
        elif self._job_is_over():
            if is_worker:
                self.failures.append(process)
            else:
                self._survive(process, "The job is ending, so it is not restarted.")
        elif self._within_limit(process):
            self._restart(process)
        else:
            self._stop_restarting(process)

    def _restart(self, process: Life) -> None:
        assert process.exited_at
        node = process.node
        delay = self._backoffs[node].delay_after(process.exited_at - process.started_at)
        if self._fleet.delays_restarts:
            delay = 0.0
        self._restarted.add(node)
        self.restart_times[node] = process.exited_at + delay
        self._survive(process, f"Restarting it{in_seconds(delay)}")

    def _stop_restarting(self, process: Life) -> None:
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
        """Fails a job in which some node waits for what cannot come."""
        scheduler = self.scheduler
        for node, since in self._abandoned.items():
            if (scheduler.clues.lacked_server_at or 0.0) > since:
                self.failures.append(self.latest[node])
        if scheduler.code == 0 and scheduler.exited_at:
            for process in self.running(Role.WORKER):
                waits = (process.clues.unstarted_at or 0.0) > scheduler.exited_at
                if waits and process.node in self.replaced:
                    self.failures.append(self.replaced[process.node])

    def _replaceable(self, process: Life) -> bool:
        if self._recovery.max_restarts == 0:
            return False
        if process.node.role is Role.WORKER:
            return self._recovery.on_worker_death is WorkerPolicy.WAIT
        died = process.was_taken or process.seems_signalled or process.clues.fenced
        return died or self._are_dispensable([process.node])

    def _are_dispensable(self, nodes: Collection[Node]) -> bool:
        """Whether they are servers that the job has done without before, and it has others.

        Whether any data is lost with them is for the scheduler to say.
        """
        servers = {node for node in self.latest if node.role is Role.SERVER}
        others = servers - set(nodes) - self._abandoned.keys()
        return bool(others) and set(nodes) <= servers & self._restarted

    def _job_has_failed(self) -> bool:
        return self.failed() or self.scheduler.clues.failed_at is not None

    def _job_is_over(self) -> bool:
        # Under shrink the job can have workers that are not ours.
        finished = not self.shrinks and self.unfinished_workers == 0
        return finished or self.scheduler.code == 0 or not self._restarts_allowed

    def _within_limit(self, process: Life) -> bool:
        assert process.exited_at
        # SIGKILL comes from outside, so it says nothing about a program that had enough memory.
        killed = process.fatal_signal == signal.SIGKILL and not process.out_of_memory
        return killed or self._limits[process.node].take(process.exited_at)

    def _survive(self, process: Life, sequel: str) -> None:
        self._fleet.bury(process)
        lines = [f"{process.node} {process.fate()}. {sequel}".rstrip()]
        if process.node.role is Role.SERVER and not (process.was_taken or process.clues.fenced):
            # The job's other output buries why it could not start.
            lines += [*process.last_lines(), *process.last_words(clues.TOO_SMALL)][-1:]
        self._console.say("\n    ".join(lines))
