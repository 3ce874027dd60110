"""Says which process made a job fail."""

from kvlaunch.job import SCHEDULER
from kvlaunch.node_run import NodeRun
from kvlaunch.node_table import NodeTable

# How soon after a death the scheduler fails the job, if that death is why. A scheduler that is
# itself recovering takes longer, since it must first hear from the nodes.
_DETECTION_SECONDS = 2.0
_RECOVERY_SECONDS = 10.0


def find_culprit(nodes: NodeTable) -> NodeRun:
    """Returns the process that is to blame for the job's failure.

    The order of exits misleads: nodes that only learn of a failure often exit before its cause.
    """
    by_themselves = [process for process in nodes.failures if not process.stopped]
    killed = (process for process in by_themselves if process.was_killed)
    return _named_by_scheduler(nodes) or next(killed, by_themselves[0])


def exit_status(culprit: NodeRun) -> int:
    assert culprit.code
    return culprit.code if culprit.code > 0 else 128 - culprit.code


def describe(culprit: NodeRun) -> str:
    fate = "made the job fail, and had to be stopped" if culprit.stopped else culprit.fate()
    if lines := culprit.last_lines():
        return "\n    ".join([f"{culprit.node} {fate}. Its last lines:", *lines])
    return f"{culprit.node} {fate}. It printed nothing."


def _named_by_scheduler(nodes: NodeTable) -> NodeRun | None:
    """The scheduler names a node. This finds which of that node's processes it meant."""
    scheduler = nodes.scheduler
    node, failed_at = scheduler.events.culprit, scheduler.events.failed_at
    if not node or not failed_at or node not in nodes.latest:
        return None
    recovering = SCHEDULER in nodes.replaced and (
        failed_at - scheduler.started_at < _RECOVERY_SECONDS
    )
    survived_before = failed_at - (_RECOVERY_SECONDS if recovering else _DETECTION_SECONDS)

    def died_since(process: NodeRun, moment: float) -> bool:
        return process.exited_at is None or process.exited_at > moment

    latest, replaced = nodes.latest[node], nodes.replaced.get(node)
    # A replacement that came too late is refused, or waits for a scheduler that has gone.
    too_late = died_since(latest, failed_at) and (latest.stopped or latest.code in (0, 1))
    if replaced and too_late and died_since(replaced, survived_before):
        return replaced
    if latest.code and (latest in nodes.failures or died_since(latest, survived_before)):
        return latest
    return None
