"""kill -9 of the scheduler."""

import pytest

from survivors import RECOVERED


def test_restarted_scheduler_ends_a_barrier_and_handles_a_death(new_job):
    job = new_job("train").begin()
    # So that the new scheduler has a past to recover: a meeting, and a map that is not the first.
    job.cue("barrier")
    job.replace("server 1")
    for worker in job.workers:
        worker.await_log("past the barrier")
    job.kill("scheduler")
    job.await_steps()
    job.cue("barrier")
    for worker in job.workers:
        worker.await_log("at the barrier", 2)
    job.start("scheduler").await_log(RECOVERED)
    for worker in job.workers:
        worker.await_log("past the barrier", 2)
    job.replace("server 0")
    job.finish(deaths=1)


def test_barrier_that_the_dead_scheduler_had_been_sent_completes(new_job):
    job = new_job("train").begin()
    job.scheduler.freeze()
    job.cue("barrier")
    for worker in job.workers:
        worker.await_log("at the barrier")
    job.kill("scheduler")
    job.start("scheduler")
    job.finish(deaths=0)


def test_job_finishes_with_no_scheduler(new_job):
    job = new_job("train").begin()
    job.kill("scheduler")
    job.finish()


@pytest.mark.release_only
def test_barrier_with_no_scheduler_fails_at_the_timeout(new_job):
    job = new_job("train", workers=1, servers=1)
    job.start("scheduler").await_log("scheduler listens")
    job.start("server 0").await_log("server listens")
    worker = job.start("worker 0", KVSTORE_TIMEOUT=2)
    job.await_steps()
    job.kill("scheduler")
    job.cue("barrier")
    assert worker.wait() == 1
    error = worker.log.splitlines()[-1]
    assert f"the scheduler at 127.0.0.1:{job.variables['DMLC_PS_ROOT_PORT']} has not" in error
    assert "Barrier() needs it" in error
