"""Runs a job's processes to their end, and leaves none behind."""

import mmap
import signal
import sys
import threading
import time
from collections.abc import Callable

from kvlaunch import culprit, process_tree
from kvlaunch.console import Console
from kvlaunch.ending import Ending
from kvlaunch.errors import UNAVAILABLE, LaunchError
from kvlaunch.fleet import GRACE_SECONDS, Fleet
from kvlaunch.guard import TICK_SECONDS, run_guarded, stop_signals, wake
from kvlaunch.job import SCHEDULER, Job, Node, Task
from kvlaunch.node_table import NodeTable
from kvlaunch.relay import Relay

# An agent gives its node time to obey SIGTERM, and then the manager must see the agent exit.
_REMOTE_STOP_SECONDS = 8.0


def supervise(job: Job, fleet: Fleet, log: int | None) -> tuple[int, bool]:
    """Returns the job's exit status, and whether it failed in a way that a new start may mend."""
    for number in stop_signals() - {signal.SIGPIPE}:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    # The supervising process is a fork, and its exit status can be any worker's, so it returns
    # this flag through shared memory.
    may_restart = mmap.mmap(-1, 1)

    def run(signals: set[signal.Signals]) -> int:
        supervisor = _Supervisor(signals, job, fleet, Console(log))
        status = supervisor.run()
        may_restart[0] = supervisor.may_restart()
        return status

    try:
        fleet.prepare()
        status, interrupted = run_guarded(run)
    except BaseException:
        fleet.clean_up()
        raise
    return status, bool(may_restart[0]) and not interrupted


class _Supervisor:
    def __init__(
        self, signals: set[signal.Signals], job: Job, fleet: Fleet, console: Console
    ) -> None:
        self._fleet = fleet
        self._is_restart = job.attempt > 0
        self._signals = signals
        self._console = console
        self._nodes = NodeTable(fleet, job.recovery, console)
        self._ending = Ending(self._nodes, console)
        self._has_children = False
        # The first stop signal that came, or 0.
        self._interruption = 0
        self._start_error: LaunchError | None = None
        self._survivors: list[int] = []
        self._status: int | None = None
        self._status_page: str | None = None
        for label, url in job.quicklinks.items():
            console.say(f"{label}: {url}")

    def run(self) -> int:
        try:
            self._start()
            self._wait(lambda: self._aborted() or self._job_ended())
            self._nodes.end_restarts()
            if not self._ending.stranded:
                self._wait(lambda: self._aborted() or not self._busy(), self._fleet.grace_seconds)
            self._stop()
        finally:
            self._fleet.clean_up()

        # Writing blocks for as long as our reader likes, and signals must still be heard.
        threading.Thread(target=self._write_report, daemon=True).start()
        self._wait(lambda: self._interruption != 0 or self._status is not None)
        self._wait(lambda: self._status is not None, GRACE_SECONDS)
        return self._status if self._status is not None else 128 + self._interruption

    def may_restart(self) -> bool:
        if self._interruption or self._console.errors:
            return False
        if self._start_error:
            # A cluster that has never run the job is more likely refusing it than failing.
            has_run = self._is_restart or bool(self._nodes.latest)
            return self._start_error.status == UNAVAILABLE and has_run
        return self._nodes.failed() and self._nodes.unfinished_workers > 0

    def _start(self) -> None:
        self._attempt(lambda: self._fleet.open(Relay(self._console)))
        self._wait(lambda: self._aborted() or self._fleet.is_ready())
        for task in self._fleet.tasks:
            if task.remark:
                self._console.say(task.remark)
        for task in self._fleet.tasks:
            self._start_node(task)
            self._take_interruption(0)
            self._reap()

    def _start_node(self, task: Task) -> None:
        if not self._aborted():
            self._attempt(lambda: self._nodes.start(task), task.node)
            self._has_children = True

    def _attempt(self, step: Callable[[], None], *nodes: Node) -> None:
        try:
            step()
        except LaunchError as error:
            if not self._nodes.abandon(nodes or error.nodes, str(error)):
                self._start_error = self._start_error or error
                self._nodes.end_restarts()

    def _stop(self) -> None:
        self._reap()
        self._nodes.mark_stopped()
        self._fleet.stop_remote_nodes()
        self._wait(lambda: not self._fleet.is_stopping_remote_nodes(), _REMOTE_STOP_SECONDS)
        if self._has_children:
            process_tree.terminate(process_tree.descendants())
            self._wait(lambda: not self._has_children, GRACE_SECONDS)
        if self._has_children:
            self._survivors = process_tree.kill_descendants()
            self._reap()
        for process in self._nodes.latest.values():
            process.close_output()

    def _write_report(self) -> None:
        status = 1
        try:
            # This comes first, because the report tells of output that could not be written.
            self._console.flush()
            status = self._report()
            self._console.flush()
        finally:
            self._status = status
            wake()

    def _report(self) -> int:
        say = self._console.say
        for pid in self._survivors:
            say(f"process {pid} outlived SIGKILL. It is another user's, or stuck in the kernel.")
        if self._start_error:
            say(str(self._start_error))
            return self._start_error.status
        if self._nodes.failed():
            process = culprit.find_culprit(self._nodes)
            say(culprit.describe(process))
            if self._interruption in (0, signal.SIGPIPE):
                return culprit.exit_status(process)
        for error in list(self._console.errors.values()):
            if not isinstance(error, BrokenPipeError):
                say(f"cannot write the job's output: {error.strerror}. Send it somewhere else.")
                return 1
        if self._interruption:
            return 128 + self._interruption
        return 128 + signal.SIGPIPE if self._console.errors else 0

    def _aborted(self) -> bool:
        return self._interruption != 0 or self._start_error is not None

    def _busy(self) -> bool:
        return self._fleet.is_busy(self._has_children)

    def _job_ended(self) -> bool:
        return self._nodes.failed() or self._ending.reached(time.monotonic())

    def _wait(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        self._reap()
        while not done() and (left := deadline - time.monotonic()) > 0:
            self._take_interruption(min(left, TICK_SECONDS))
            self._reap()

    def _take_interruption(self, seconds: float) -> None:
        """Waits up to `seconds` for a stop signal. SIGCHLD ends the wait too."""
        received = signal.sigtimedwait(self._signals, seconds)
        if received and received.si_signo in self._signals - {signal.SIGCHLD}:
            self._interruption = self._interruption or received.si_signo
            self._nodes.end_restarts()

    def _reap(self) -> None:
        codes, self._has_children = process_tree.reap()
        self._nodes.note_exits(self._fleet.poll(codes))
        for task in self._nodes.take_due_restarts():
            self._start_node(task)
        if not self._aborted():
            self._attempt(self._fleet.check)
        self._announce_status_page()

    def _announce_status_page(self) -> None:
        """Prints the address when it changes, as it can when the scheduler is restarted."""
        scheduler = self._nodes.latest.get(SCHEDULER)
        if scheduler and (page := scheduler.events.status_page) and page != self._status_page:
            self._status_page = page
            self._console.say(f"status page: {page}")
