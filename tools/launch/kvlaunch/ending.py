"""Says when a job that has not failed has nothing more to wait for."""

from kvlaunch.console import Console
from kvlaunch.job import SCHEDULER, Role
from kvlaunch.node_table import NodeTable

_FIRST_NOTICE_SECONDS = 1.0
_NOTICE_SECONDS = 60.0


class Ending:
    """The job ends with its workers. Under shrink it can have others, so the scheduler decides."""

    def __init__(self, nodes: NodeTable, console: Console) -> None:
        # Whether the nodes that still run wait for something that cannot come.
        self.stranded = False
        self._nodes = nodes
        self._console = console
        self._next_notice: float | None = None

    def reached(self, now: float) -> bool:
        nodes = self._nodes
        workers = nodes.running(Role.WORKER)
        if any(node.role is not Role.SERVER for node in nodes.restart_times):
            return False
        if not nodes.shrinks:
            return not workers
        if nodes.scheduler.code is not None:
            # The job went on without a frozen worker, which would never exit.
            return all(worker.is_frozen() for worker in workers)
        if SCHEDULER in nodes.replaced:
            # A scheduler that was restarted as the job ended has nobody to recover from.
            self.stranded = not workers and not nodes.running(Role.SERVER)
        else:
            self.stranded = self._cannot_start()
        if not workers and not self.stranded:
            self._explain_wait(now)
        return self.stranded

    def _cannot_start(self) -> bool:
        """Whether workers exited before the start. Any that died become the job's failure."""
        nodes = self._nodes
        waited_to_start_at = nodes.scheduler.events.waited_to_start_at or 0.0
        workers = nodes.workers()
        early = [w for w in workers if w.exited_at and w.exited_at < waited_to_start_at]
        nodes.failures.extend(
            sorted((w for w in early if w.code != 0), key=lambda w: w.exited_at or 0.0)
        )
        if len(early) == len(workers):
            self._console.say(
                "the job never started, and its workers have exited. "
                "Check that their command calls KVStore::Create."
            )
        return nodes.failed() or len(early) == len(workers)

    def _explain_wait(self, now: float) -> None:
        if self._next_notice is None:
            self._next_notice = now + _FIRST_NOTICE_SECONDS
        elif now >= self._next_notice:
            self._next_notice = now + _NOTICE_SECONDS
            self._console.say(
                "its own workers have exited. Waiting for the scheduler, which may have others; "
                "Ctrl-C stops the job."
            )
