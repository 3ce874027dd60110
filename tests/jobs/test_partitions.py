"""Each node has a network namespace, and packets between some of them vanish."""

import pytest

from namespaces import Network
from survivors import DETECTED

NODES = ["scheduler", "server 0", "server 1", "worker 0", "worker 1"]


@pytest.fixture
def network(namespaces):
    return Network(namespaces, NODES)


@pytest.fixture
def begin(new_job, network):
    def begin(scenario):
        job = new_job(scenario, DMLC_PS_ROOT_URI=network.addresses["scheduler"])
        job.wrappers = {name: host.enter for name, host in network.hosts.items()}
        return job.begin()

    return begin


def assert_fenced(job, name):
    node = job.nodes.pop(name)
    assert node.wait() == 1
    assert f"{name} was fenced:" in node.log


@pytest.mark.parametrize("scenario", ["train", pytest.param("count", marks=pytest.mark.long)])
def test_server_cut_off_from_everyone_is_fenced_when_it_returns(begin, network, scenario):
    job = begin(scenario)
    network.cut("server 0")
    job.scheduler.await_match(f"server 0 .* frozen or cut off. {DETECTED}")
    job.await_steps()
    network.heal()
    assert_fenced(job, "server 0")
    job.finish(deaths=1)


@pytest.mark.parametrize(
    ("scenario", "other"),
    [
        ("count", "server 0"),
        pytest.param("train", "server 0", marks=pytest.mark.long),
        pytest.param("train", "worker 0", marks=pytest.mark.long),
        pytest.param("count", "worker 0", marks=pytest.mark.long),
        pytest.param("train", "scheduler", marks=pytest.mark.long),
    ],
)
def test_server_cut_off_from_one_node_is_dropped(begin, network, scenario, other):
    job = begin(scenario)
    network.cut("server 1", [other])
    job.scheduler.await_match(f"server 1 .* cut off.* {DETECTED}")
    assert_fenced(job, "server 1")
    job.finish(deaths=1)


@pytest.mark.long
def test_training_goes_on_while_the_scheduler_is_cut_off(begin, network):
    job = begin("train")
    network.cut("scheduler")
    job.scheduler.await_log("the scheduler has heard from no node")
    for worker in job.workers:
        worker.await_log("has not answered for")
    job.await_steps()
    job.cue("barrier")
    job.workers[0].await_log("at the barrier")
    network.heal()
    job.await_steps()
    job.replace("server 0")
    job.finish(deaths=1)


@pytest.mark.long
def test_server_that_died_while_the_scheduler_was_cut_off_is_found(begin, network):
    job = begin("count")
    network.cut("scheduler")
    job.scheduler.await_log("the scheduler has heard from no node")
    job.kill("server 0")
    network.heal()
    job.finish(deaths=1)
