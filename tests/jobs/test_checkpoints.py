"""One job saves, and another loads."""

import json
import re
import shutil
from pathlib import Path

import pytest

from nodes import wait_until
from survivors import DETECTED, REBUILT


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "checkpoint"
    # pytest keeps its folders, and this may be large.
    shutil.rmtree(tmp_path)


@pytest.mark.release_only
def test_50_steps_and_50_more_on_other_servers_give_the_bits_of_100(new_job, path):
    def checksum(**options):
        return re.search(r"checksum .*", new_job("train", **options).run())[0]

    whole = checksum(servers=3, steps=100)
    assert checksum(servers=3, steps=50, save=path) != whole
    for servers in (2, 5):
        log = new_job("train", servers=servers, steps=100, load=path).run()
        assert "starts at 50\n" in log
        assert whole in log


def last_saved(job):
    return int(re.findall(r"^saved (\d+)\n", job.workers[0].log, re.MULTILINE)[-1])


def assert_loads(new_job, path, step):
    assert f"starts at {step}\n" in new_job("train", load=path, steps=step + 2).run()


def freeze_in_a_save(job, path):
    """Leaves the servers frozen, with a save begun and its parts not all written."""
    servers = [job.nodes[f"server {rank}"] for rank in range(2)]

    def unfinished():
        published = json.loads((path / "kvstore-manifest.json").read_text())["folder"]
        return [each for each in path.glob("kvstore-*-*") if each.name > published]

    def caught():
        for server in servers:
            server.freeze()
        for folder in unfinished():
            if (folder / "staging").exists() and len(list(folder.glob("part-*"))) < len(servers):
                return True
        for server in servers:
            server.thaw()
        return False

    job.workers[0].await_log("saved ")
    wait_until(caught)


def test_save_outlives_a_server(new_job, path):
    job = new_job("train", save=path, save_every=1).begin()
    freeze_in_a_save(job, path)
    job.kill("server 0")
    job.nodes["server 1"].thaw()
    job.finish(deaths=1)
    assert [(each / "kvstore-manifest.json").exists() for each in path.glob("*/")] == [True, True]
    assert_loads(new_job, path, last_saved(job))


def test_whole_job_killed_in_a_save_leaves_the_previous_checkpoint(new_job, path):
    job = new_job("train", save=path, save_every=1).begin()
    freeze_in_a_save(job, path)
    for node in job.nodes.values():
        node.kill()
    assert_loads(new_job, path, last_saved(job))


def test_full_disk_is_an_error_for_every_worker_and_training_goes_on(new_job, namespaces, path):
    path.mkdir()
    mounts = namespaces.make("--mount")
    mounts.run('mount -t tmpfs -o size=16m tmpfs "$1"', path, or_skip=True)
    seen_from_here = Path(f"/proc/{mounts.pid}/root{path}")
    job = new_job("train")
    job.wrappers = {f"server {rank}": mounts.enter for rank in range(2)}
    job.begin()
    job.cue(f"save {path}")
    first = int(job.workers[0].await_match(r"\nsaved (\d+)\n")[1])

    filler = seen_from_here / "filler"
    filler.write_bytes(bytes(shutil.disk_usage(seen_from_here).free - 100_000))
    job.cue(f"save {path}")
    for worker in job.workers:
        worker.await_match(r"not saved: [^\n]*No space left on device")
    job.await_steps()
    filler.unlink()
    previous = shutil.copytree(seen_from_here, path.parent / "previous")

    job.cue(f"save {path}")
    job.workers[0].await_log("\nsaved ", 2)
    job.finish(deaths=0)
    assert_loads(new_job, previous, first)


@pytest.mark.long
def test_5_gib_tensor_is_replicated_saved_and_restored(new_job, path):
    job = new_job("huge", workers=1, save=path)
    job.start_the_rest()
    job.workers[0].await_log("pushed", seconds=600)
    # What is saved then comes from a copy that was rebuilt.
    job.kill("server 0")
    job.start("server 0")
    job.scheduler.await_log(REBUILT, seconds=600)
    job.kill("server 1")
    job.cue("stop")
    job.assert_succeeds(seconds=600)
    assert job.scheduler.log.count(DETECTED) == 2

    job = new_job("huge", workers=1, servers=3, load=path)
    job.start_the_rest()
    job.assert_succeeds(seconds=600)
    assert DETECTED not in job.scheduler.log
