"""kill -9 of a server."""

import re

import pytest

from nodes import reserve_port
from survivors import REBUILT, balanced


@pytest.mark.parametrize("shm", [1, 0])
def test_sync_training_ends_with_the_undisturbed_bits(new_job, build_dir, shm):
    plugin = build_dir / "lib" / "liblamb.so"

    def lamb_job(**options):
        job = new_job("train", updater="lamb", plugin=plugin, KVSTORE_SHM=shm, **options)
        job.service.append(f"--plugin={plugin}")
        return job

    job = lamb_job().begin()
    for rank in (0, 1):
        job.replace(f"server {rank}")
    job.finish(deaths=2)
    result = re.search(r"checksum \d+ after (\d+)\n", job.workers[0].log)
    assert result[0] in lamb_job(steps=result[1]).run()


def test_state_of_an_updater_that_runs_on_one_copy_survives(new_job):
    job = new_job("train", updater="trace", KVSTORE_SERVER_THREADS=3)
    job.service = job.worker
    job.begin()
    for rank in (1, 0):
        job.replace(f"server {rank}")
        job.await_steps()
    job.finish(deaths=2)


@pytest.mark.parametrize(("shm", "van"), [(1, "tcp"), (0, "tcp"), (0, "zmq")])
@pytest.mark.parametrize("steps", [0, pytest.param(10_000, marks=pytest.mark.long)])
def test_async_pushes_count_once(new_job, shm, van, steps):
    variables = {"KVSTORE_SHM": shm, "KVSTORE_VAN": van, "KVSTORE_SERVER_THREADS": 2}
    job = new_job("count", workers=4, steps=steps, **variables).begin()
    job.replace("server 0")
    job.kill("server 1")
    job.finish(deaths=2, seconds=300)
    counts = [re.search(r"counted (\d+) of which (\d+)", worker.log) for worker in job.workers]
    assert {int(count[1]) for count in counts} == {sum(int(count[2]) for count in counts)}


@pytest.mark.parametrize("shm", [1, pytest.param(0, marks=pytest.mark.long)])
def test_staleness_stays_bounded(new_job, shm):
    job = new_job("count", workers=3, staleness=2, KVSTORE_SHM=shm).begin()
    for rank in (0, 1):
        # The others' pulls then wait at the server that dies.
        job.nodes["worker 1"].freeze()
        job.kill(f"server {rank}")
        job.nodes["worker 1"].thaw()
        job.start(f"server {rank}")
        job.scheduler.await_log(REBUILT, rank + 1)
    job.finish(deaths=2)


@pytest.mark.parametrize("shm", [1, pytest.param(0, marks=pytest.mark.long)])
def test_allgather_and_reduce_scatter_stay_exact(new_job, shm):
    job = new_job("scatter", workers=3, KVSTORE_SHM=shm).begin()
    for rank in (0, 1, 0):
        job.replace(f"server {rank}")
    job.finish(deaths=3)


def test_copies_are_rebuilt_on_the_survivors_and_the_log_gives_the_times(new_job):
    job = new_job("train", servers=3).begin()
    job.kill("server 1")
    job.scheduler.await_match(
        r"server 1 \(host .* Detected in \d+ ms.*promoted the backups of 1365 shards in \d+ ms"
        rf".*{REBUILT}: rebuilt in \d+ ms.*{balanced(2)}"
    )
    job.kill("server 0")
    job.scheduler.await_log("one server is left")
    job.finish(deaths=2)


@pytest.mark.parametrize("shm", [1, 0])
def test_replacement_on_the_same_address(new_job, shm):
    job = new_job("train", KVSTORE_SHM=shm)
    with reserve_port() as holder:
        port = holder.getsockname()[1]
        job.start("server 0", PORT=port)
        job.begin()
        job.replace("server 0", PORT=port)
        assert f"advertises 127.0.0.1:{port}" in job.nodes["server 0"].log
        job.kill("server 1")
        job.finish(deaths=2)


def assert_all_name_the_lost_shards(job):
    for node in job.nodes.values():
        assert node.wait() == 1
        assert re.search(r"No copy is left of \d+ of the 4096 shards \(\d+, ", node.log), node.log
        assert "wrong result" not in node.log


@pytest.mark.parametrize("scenario", ["train", "count"])
def test_only_copy_is_lost_though_a_replacement_comes(new_job, scenario):
    job = new_job(scenario, KVSTORE_REPLICAS=1)
    with reserve_port() as holder:
        job.start("server 0", PORT=holder.getsockname()[1])
        job.begin()
        # So that the workers find the empty server before they hear of the death.
        job.scheduler.freeze()
        job.kill("server 0")
        empty = job.start("server 0", PORT=holder.getsockname()[1])
        empty.await_log("server listens at")
    del job.nodes["server 0"]
    job.scheduler.thaw()
    assert_all_name_the_lost_shards(job)


def test_both_copies_are_lost(new_job):
    job = new_job("train", servers=3).begin()
    job.nodes["server 2"].freeze()
    job.kill("server 0")
    job.kill("server 2")
    assert_all_name_the_lost_shards(job)
