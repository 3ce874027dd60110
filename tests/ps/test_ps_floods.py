"""Senders slow down to their recipients' pace, and nothing deadlocks. See floods.cc."""

import re
from collections.abc import Callable

import pytest

from ps_jobs import VANS, PsJob

MakeJob = Callable[..., PsJob]
WINDOW = {"KVSTORE_QUEUE_BYTES": "1M"}


@pytest.mark.release_only
@pytest.mark.parametrize(
    ("scenario", "van"), [*(("slow_servers", van) for van in VANS), ("relay", "shm")]
)
def test_memory_stays_bounded_at_both_ends(ps_job: MakeJob, scenario: str, van: str) -> None:
    job = ps_job(scenario, **WINDOW, **VANS[van]).launch()
    job.assert_succeeds()
    for name, node in job.nodes.items():
        assert int(re.findall(r"VmHWM:\s+(\d+) kB", node.log)[0]) < 45 << 10, name


@pytest.mark.parametrize(
    "scenario",
    [
        "late_responses",
        "handlers_flood_each_other",
        "handler_floods_one_that_waits",
        "handlers_flood_themselves",
        "recipient_leaves",
    ],
)
def test_a_full_window_is_no_deadlock(ps_job: MakeJob, scenario: str) -> None:
    ps_job(scenario, **WINDOW).launch().assert_succeeds()


def test_a_blocked_sender_has_a_deadline(ps_job: MakeJob) -> None:
    # With the default window.
    job = ps_job("stuck_handler", KVSTORE_HEARTBEAT_TIMEOUT=2).launch_with_deadline_at("worker 0")
    job.assert_all_fail_with(
        r"worker 0 has waited \S+ s to send a request \(app 1, customer 0\), because server 1 "
        r"handles none of the 16\.\d MiB"
    )
