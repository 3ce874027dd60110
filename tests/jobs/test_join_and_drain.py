"""Servers come and go on request."""

import pytest

from survivors import balanced


def start_drain(build_dir, job, rank):
    command = [build_dir / "bin" / "kvctl", "drain", job.write_job_file(), str(rank)]
    return job.spawn("kvctl", command, {})


@pytest.fixture
def drain(build_dir):
    def drain(job, rank):
        kvctl = start_drain(build_dir, job, rank)
        return kvctl.wait(), kvctl.log

    return drain


@pytest.mark.parametrize(("scenario", "replicas"), [("train", 2), ("train", 1), ("count", 1)])
def test_every_server_is_exchanged_for_a_new_one(new_job, drain, scenario, replicas):
    job = new_job(scenario, KVSTORE_REPLICAS=replicas).begin()
    # One brings a rank, and one is given the next.
    job.start("server 2")
    job.scheduler.await_log(balanced(3))
    job.start("server")
    job.scheduler.await_log(balanced(4))
    for rank in (0, 1):
        assert drain(job, rank) == (0, f"server {rank} has left the job\n")
        assert job.nodes[f"server {rank}"].wait() == 0
    job.finish(deaths=0)


def test_last_server_and_an_unknown_one_are_not_drained(new_job, drain):
    job = new_job("train").begin()
    status, output = drain(job, 7)
    assert status == 1
    assert "the job has no server 7" in output
    assert drain(job, 0)[0] == 0
    status, output = drain(job, 1)
    assert status == 1
    assert "no other server could take the shards of server 1" in output
    job.finish(deaths=0)


def test_server_without_the_plugin_is_refused(new_job, build_dir):
    plugin = build_dir / "lib" / "liblamb.so"
    job = new_job("train", updater="lamb", plugin=plugin)
    job.service.append(f"--plugin={plugin}")
    job.begin()
    job.service.pop()
    job.start("server 2")
    misfit = job.nodes.pop("server 2")
    assert misfit.wait() == 1
    assert "it lacks the updater 'lamb'" in misfit.log
    job.finish(deaths=0)


@pytest.mark.long
@pytest.mark.parametrize("victim", ["server 0", "server 1", "scheduler"])
def test_drain_outlives_a_death(new_job, build_dir, victim):
    for _ in range(5):
        job = new_job("train", servers=3).begin()
        # Or the drain would be over before the test had read of it.
        job.nodes["server 2"].freeze()
        kvctl = start_drain(build_dir, job, 0)
        job.scheduler.await_log("draining server 0")
        job.nodes["server 2"].thaw()
        job.nodes.pop(victim).kill()
        if victim == "scheduler":
            job.start(victim)
        assert kvctl.wait() == 0, kvctl.log
        job.finish()
