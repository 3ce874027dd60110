"""Runs a job, and after a failure starts it again as often as --job-restarts allows."""

import contextlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable

from kvlaunch.console import open_log
from kvlaunch.errors import UNAVAILABLE, LaunchError
from kvlaunch.fleet import Fleet
from kvlaunch.job import Job
from kvlaunch.restart_policy import Backoff, in_seconds
from kvlaunch.supervisor import supervise
from kvlaunch.tool import notify

_FIRST_DELAY_SECONDS = 2.0
_FLEETS_KEPT = 16


def run_attempts(plan: Callable[[int], tuple[Job, Fleet]]) -> int:
    """Returns the last attempt's exit status. `plan` makes a new job for an attempt's number."""
    job, fleet = plan(0)
    log = open_log(job.log_file) if job.log_file else None
    most = job.recovery.job_restarts
    backoff = Backoff(_FIRST_DELAY_SECONDS, job.recovery.max_restart_delay)
    # Earlier fleets are kept because they hold their ports. So even if the user's secret is the
    # same for every attempt, no survivor of one can reach the next.
    earlier: deque[Fleet] = deque(maxlen=_FLEETS_KEPT)

    def say(message: str) -> None:
        notify(message)
        if log is not None:
            with contextlib.suppress(OSError):
                os.write(log, os.fsencode(f"kvlaunch: {message}\n"))

    for attempt in itertools.count():
        started_at = time.monotonic()
        try:
            if attempt:
                earlier.append(fleet)
                job, fleet = plan(attempt)
            status, may_restart = supervise(job, fleet, log)
        except LaunchError as error:
            # A cluster that has taken the job before may take it again.
            if not attempt or error.status != UNAVAILABLE:
                raise
            say(str(error))
            status, may_restart = error.status, True
        if not may_restart or not most:
            break
        if attempt == most:
            say(f"the job has used up --job-restarts {most}. Mend the cause, or raise the limit.")
            break
        delay = backoff.delay_after(time.monotonic() - started_at)
        say(f"job restart {attempt + 1} of {most}: starting every node anew{in_seconds(delay)}")
        time.sleep(delay)
    return status
