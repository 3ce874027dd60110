"""SIGSTOP of a server."""

import time

import pytest

from survivors import DETECTED, REBUILT


@pytest.mark.parametrize(
    ("scenario", "shm"),
    [
        ("train", 1),
        ("count", 0),
        pytest.param("train", 0, marks=pytest.mark.long),
        pytest.param("count", 1, marks=pytest.mark.long),
    ],
)
def test_server_that_wakes_too_late_is_fenced(new_job, scenario, shm):
    job = new_job(scenario, servers=3, KVSTORE_SHM=shm)
    # A node is given the longer of its own deadline and the scheduler's, so the others keep theirs.
    job.start("scheduler", KVSTORE_HEARTBEAT_TIMEOUT=2)
    sleeper = job.start("server 1", KVSTORE_HEARTBEAT_TIMEOUT=2)
    job.begin()
    sleeper.freeze()
    job.scheduler.await_match(f"server 1 .* has sent no heartbeat .*{DETECTED}.*{REBUILT}")
    job.await_steps()
    # It wakes up to the pushes and pulls that were on their way.
    sleeper.thaw()
    assert job.nodes.pop("server 1").wait() == 1
    assert "server 1 was fenced:" in sleeper.log
    job.finish(deaths=1)


@pytest.mark.parametrize("shm", [1, 0])
def test_short_stop_is_ridden_out(new_job, shm):
    job = new_job("train", KVSTORE_SHM=shm, KVSTORE_HEARTBEAT_TIMEOUT=30).begin()
    job.nodes["server 0"].freeze()
    # Well over the time that a dead process is given.
    time.sleep(0.5)
    job.nodes["server 0"].thaw()
    job.finish(deaths=0)
