"""Servers come and go on request."""

import pytest

from survivors import balanced


@pytest.fixture
def drain(build_dir):
    def drain(job, rank):
        command = [build_dir / "bin" / "kvctl", "drain", job.write_job_file(), str(rank)]
        kvctl = job.spawn("kvctl", command, {})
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
