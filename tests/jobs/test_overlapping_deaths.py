"""A node dies while the job is still dealing with another's death, or saves, loads or ends."""

import random
import time

import pytest

from nodes import wait_until
from survivors import DETECTED, RECOVERED, balanced

pytestmark = pytest.mark.long


def is_repaired(log, victims, servers):
    signs = [DETECTED] if any(name.startswith("server") for name in victims) else []
    if "scheduler" in victims:
        if log.rfind(RECOVERED) < log.rfind("kvlaunch: scheduler was killed"):
            return False
        signs.append(RECOVERED)
    return all(0 <= log.rfind(sign) < log.rfind(balanced(servers)) for sign in signs)


@pytest.mark.parametrize(
    ("scenario", "servers", "shm"), [("train", 2, 1), ("train", 3, 0), ("count", 2, 0)]
)
def test_deaths_in_quick_succession(launch, tmp_path, scenario, servers, shm):
    options = {"save": tmp_path, "save_every": 2, "KVSTORE_SHM": shm}
    job = launch(scenario, "--on-worker-death", "wait", workers=3, servers=servers, **options)
    for _ in range(15):
        job.await_steps()
        start = len(job.scheduler.log)
        # Only one server, but its replacement too.
        nodes = ["scheduler", "worker 0", "worker 1"] + [f"server {random.randrange(servers)}"] * 2
        victims = random.choices(nodes, k=4)
        for victim in victims:
            job.kill(victim)
            time.sleep(random.choice([0, random.uniform(0, 0.3)]))
        wait_until(lambda s=start, v=victims: is_repaired(job.scheduler.log[s:], v, servers))
    job.finish()


@pytest.mark.parametrize("victim", ["server 0", "server 1", "scheduler"])
def test_death_during_init_or_load(new_job, tmp_path, victim):
    new_job("train", steps=2, save=tmp_path).run()
    for shm in [0, 1] * 4:
        job = new_job("train", load=tmp_path, KVSTORE_SHM=shm)
        job.start_the_rest()
        for rank in range(2):
            job.nodes[f"server {rank}"].await_log("serves 2 worker(s)")
        job.kill(victim)
        if victim == "scheduler":
            job.start(victim)
        job.finish()


@pytest.mark.parametrize("victim", ["server 0", "scheduler"])
def test_death_as_the_workers_close(new_job, victim):
    for shm in [0, 1] * 5:
        job = new_job("train", KVSTORE_SHM=shm).begin()
        job.cue("stop")
        job.kill(victim)
        job.assert_succeeds()


@pytest.mark.parametrize("shm", [1, 0])
def test_servers_die_while_workers_come_and_go(new_job, shm):
    job = new_job("elastic", workers=4, KVSTORE_ON_WORKER_DEATH="shrink", KVSTORE_SHM=shm)
    job.service = job.worker
    job.begin()
    for _ in range(15):
        names = [f"worker {rank}" for rank in random.sample(range(4), random.randint(1, 3))]
        for name in names:
            job.kill(name)
        time.sleep(random.uniform(0, 0.3))
        for name in names:
            job.start(name)
        job.replace(f"server {random.randrange(2)}")
        job.await_steps()
    job.finish(deaths=15)
