"""Readers in processes of their own, which find the job by kvlaunch's file."""

import time

import pytest

from survivors import await_steps
from watching import WatchedJob


def start_reader(job, job_file):
    return job.spawn("reader", [job.program, "read", *job.worker[2:], f"job_file={job_file}"], {})


def assert_hears_of_the_end(reader):
    assert reader.wait() == 0, reader.log
    assert "the job has ended." in reader.log


@pytest.mark.parametrize("shm", [1, pytest.param(0, marks=pytest.mark.long)])
def test_readers_die_freely_and_outlive_the_servers(launch, monkeypatch, shm):
    monkeypatch.setenv("KVSTORE_SHM", str(shm))
    job = launch("count")
    job.await_steps()
    steady, killed, frozen = readers = [start_reader(job, job.job_file) for _ in range(3)]
    for reader in readers:
        reader.await_log("10 keys")
        await_steps(reader)
    killed.kill()
    frozen.freeze()
    for rank in (0, 1):
        job.await_steps()
        job.replace(f"server {rank}")
        await_steps(steady)
    # Both servers that it knew are gone.
    frozen.thaw()
    late = start_reader(job, job.job_file)
    for reader in (frozen, late):
        await_steps(reader)
    job.finish(deaths=2)
    for reader in (steady, frozen, late):
        assert_hears_of_the_end(reader)


@pytest.mark.long
def test_reader_that_was_frozen_past_the_deadline_reads_on(launch):
    job = launch("count")
    job.await_steps()
    reader = start_reader(job, job.job_file)
    await_steps(reader)
    reader.freeze()
    job.replace("server 0")
    time.sleep(6)
    job.replace("server 1")
    reader.thaw()
    await_steps(reader)
    # Nor does the job's end wait for it.
    reader.freeze()
    job.finish(deaths=2)


def test_reader_that_the_scheduler_has_given_up_on_hears_of_the_end(new_job):
    job = new_job("count", WatchedJob).begin()
    reader = start_reader(job, job.job_file)
    await_steps(reader)
    reader.freeze()
    # No server that it knows is left to tell it.
    for rank in (0, 1):
        job.replace(f"server {rank}")
    job.await_status(lambda status: status["readers"] == 0)
    job.finish(deaths=2)
    reader.thaw()
    assert_hears_of_the_end(reader)


@pytest.mark.parametrize("shm", [1, 0])
def test_reader_hears_of_the_end_with_no_scheduler(watched, shm):
    job = watched(KVSTORE_SHM=shm).begin()
    reader = start_reader(job, job.job_file)
    await_steps(reader)
    job.kill("scheduler")
    job.finish()
    assert_hears_of_the_end(reader)


@pytest.mark.parametrize("shm", [1, 0])
def test_reader_outlasts_the_scheduler_but_not_the_whole_job(new_job, shm):
    job = new_job("count", WatchedJob, KVSTORE_SHM=shm).begin()
    job.write_job_file(KVSTORE_HEARTBEAT_TIMEOUT=1)
    reader = start_reader(job, job.job_file)
    await_steps(reader)
    # The reader has no scheduler and lacks a server for longer than its timeout.
    job.kill("scheduler")
    job.kill("server 0")
    reader.await_log("has not answered for")
    job.start("scheduler")
    await_steps(reader)
    for name in ("scheduler", "server 1", "worker 0", "worker 1"):
        job.kill(name)
    reader.await_log("the job has ended or is cut off")
