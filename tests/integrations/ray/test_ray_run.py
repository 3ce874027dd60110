import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster
from ray.core.generated.gcs_pb2 import ActorTableData

import kvstore
import kvstore.ray
from counting import STEPS, below, count, kill_and_await_successor
from nodes import wait_until

HERE = Path(__file__).parent


@pytest.fixture(scope="module", autouse=True)
def _two_nodes(build_dir, tmp_path_factory):
    """On loopback. Their GPUs are numbers that Ray deals out, with no device behind them."""
    paths = [build_dir / "python", HERE.parents[1] / "jobs", HERE]
    os.environ |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "RAY_USAGE_STATS_ENABLED": "0"}
    # Ray keeps a token there.
    os.environ["HOME"] = str(tmp_path_factory.mktemp("home"))
    # Or else the tests that run beside these would starve its workers.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    node = {"num_cpus": 3, "num_gpus": 1, "object_store_memory": 100 << 20}
    node["node_ip_address"] = "127.0.0.1"
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    ray.init(cluster.address, _node_ip_address="127.0.0.1")
    yield
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture(autouse=True)
def _nothing_is_left():
    yield
    wait_until(lambda: not below(os.getpid(), "ray::_Node"), 30)
    wait_until(lambda: ray.available_resources().get("CPU") == 6, 30)


def services():
    """The scheduler's actor, which is in no placement group, and then the servers'."""
    table = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE")
    alive = map(ActorTableData.FromString, table)
    pids = below(1, "_Node.serve")
    serving = [actor for actor in alive if actor.pid in pids]
    return sorted(serving, key=lambda actor: actor.placement_group_id)


def test_servers_are_spread_and_ray_restarts_them_and_the_scheduler():
    def train(store):
        def disturb(step):
            if store.rank == 0 and step == 10:
                scheduler, *servers = services()
                assert len({server.address.node_id for server in servers}) == 2
                kill_and_await_successor(store, servers[0].pid)
                os.kill(scheduler.pid, signal.SIGKILL)
            if step == 10:
                store.barrier()

        return count(store, store.rank + 1, disturb)

    assert kvstore.ray.run(train, num_workers=2) == [{3 * STEPS}] * 2


def test_a_replacement_that_cannot_start_does_not_fail_the_job(build_dir, tmp_path):
    plugin = shutil.copy(build_dir / "lib" / "liblamb.so", tmp_path)

    def train(store):
        def disturb(step):
            if step == 10:
                os.remove(plugin)
                before = {actor.pid for actor in services()}
                os.kill(services()[1].pid, signal.SIGKILL)
                wait_until(lambda: {actor.pid for actor in services()} - before)
                # Longer than the driver waits before it raises a server's failure.
                time.sleep(5)

        return count(store, 1, disturb), store.num_servers

    assert kvstore.ray.run(train, num_workers=1, plugins=[plugin]) == [({STEPS}, 1)]


def test_each_worker_gets_its_gpus():
    results = kvstore.ray.run(
        lambda store: (
            store.rank,
            os.environ["CUDA_VISIBLE_DEVICES"],
            ray.get_runtime_context().get_node_id(),
        ),
        num_workers=2,
        gpus_per_worker=1,
    )
    assert [result[:2] for result in results] == [(0, "0"), (1, "0")]
    assert results[0][2] != results[1][2]


def test_a_failures_own_traceback_reaches_the_driver():
    def train(store):
        return count(store, 1, lambda step: {}["no label"] if (store.rank, step) == (1, 3) else 0)

    with pytest.raises(kvstore.Error, match=r"(?s)^worker 1 failed:.*KeyError: 'no label'$"):
        kvstore.ray.run(train, num_workers=2)


def test_a_worker_that_dies_is_named():
    with pytest.raises(kvstore.Error, match="worker 1"):
        kvstore.ray.run(lambda store: os._exit(1) if store.rank else store.barrier(), num_workers=2)


def test_a_server_that_cannot_start_is_explained():
    with pytest.raises(kvstore.Error, match=r"(?s)^server \d failed:.*No module named 'nowhere'"):
        kvstore.ray.run(lambda _: 0, num_workers=1, updater_modules=["nowhere"])


def test_a_job_that_cannot_fit_says_what_is_short():
    with pytest.raises(
        kvstore.Error, match="it needs 3 GPUs, 1 on one node, and the cluster has 2"
    ):
        kvstore.ray.run(lambda _: 0, num_workers=3, gpus_per_worker=1, start_timeout=1)


def test_the_manuals_code(capsys):
    page = (HERE.parents[2] / "docs/guides/ray.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert re.search(r"```text\n(.*?)```", page, re.DOTALL)[1] in capsys.readouterr().out
