import gc
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from expecting import fails, is_running, wait_until


def children():
    found = set()
    for status in Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = status.read_text().rpartition(") ")[2].split()[1]
        except OSError:
            continue
        if int(parent) == os.getpid():
            found.add(status.parent.name)
    return found


@pytest.fixture(autouse=True)
def nothing_is_left():
    def holdings():
        gc.collect()
        return children(), len(os.listdir("/proc/self/fd"))

    processes, files = holdings()
    yield
    assert holdings()[0] <= processes
    wait_until(lambda: holdings()[1] <= files)


def test_it_ignores_another_jobs_variables_and_is_silent(new_cluster, monkeypatch, capfd):
    for name, value in {"DMLC_ROLE": "server", "DMLC_NUM_WORKER": "9", "PORT": "x"}.items():
        monkeypatch.setenv(name, value)
    with new_cluster("dist_async", num_workers=2, num_servers=1) as cluster:
        assert cluster.run(lambda kv: (kv.type, kv.rank)) == [("dist_async", 0), ("dist_async", 1)]
    cluster.close()
    assert capfd.readouterr() == ("", "")


def test_a_workers_exception_ends_the_others_waits(new_cluster):
    ended = []

    def work(kv):
        kv.init("w", np.zeros(1))
        if kv.rank == 1:
            raise ValueError("bad batch")
        try:
            kv.pushpull("w", np.ones(1), np.empty(1))
        finally:
            ended.append(kv.rank)

    with new_cluster(num_workers=2, num_servers=1) as cluster:
        with pytest.raises(ValueError, match="bad batch"):
            cluster.run(work)
        wait_until(lambda: ended == [0])


def test_a_node_that_cannot_start_says_why(new_cluster):
    with fails("NOT_FOUND", "server 0 failed: cannot import 'no_such_module'"):
        new_cluster(num_servers=1, updater_modules=["no_such_module"])


def assert_replaced(cluster, disturb):
    """Checks that server 0 is replaced after `disturb(pid)`, and that no push is lost."""
    (kv,) = cluster.stores
    ones = np.ones(1 << 19)
    kv.set_optimizer("add")
    kv.init("w", ones)
    pid = cluster.server_pids[0]
    disturb(pid)
    kv.push("w", ones).wait()
    wait_until(lambda: cluster.server_pids[0] != pid and kv.num_servers == 2)
    assert set(kv.pushpull("w", ones, np.empty_like(ones)).tolist()) == {3}


def test_a_killed_server_is_restarted(new_cluster, caplog):
    with new_cluster() as cluster:
        assert_replaced(cluster, lambda pid: os.kill(pid, signal.SIGKILL))
    assert caplog.messages == [
        "the cluster's server 0 failed: it exited with status -9. Restarting it."
    ]


def test_a_fenced_server_is_restarted(new_cluster, caplog):
    def freeze(pid):
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: cluster.stores[0].num_servers == 1)
        os.kill(pid, signal.SIGCONT)

    with new_cluster() as cluster:
        assert_replaced(cluster, freeze)
    assert "server 0 was fenced" in caplog.text


def test_losing_the_only_copy_is_an_error(new_cluster):
    with fails("DATA_LOSS", "server 0"), new_cluster(num_servers=1) as cluster:
        (kv,) = cluster.stores
        kv.init("w", np.zeros(1))
        os.kill(cluster.server_pids[0], signal.SIGKILL)
        wait_until(lambda: kv.pull("w") is None)


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "pass"])
def test_its_processes_end_with_their_owner(run_script, ending):
    result = run_script(f"""
        cluster = kvstore.Cluster(num_workers=2, num_servers=1, config={{"KVSTORE_TIMEOUT": 600,
                                  "KVSTORE_ON_WORKER_DEATH": "wait"}})
        cluster.run(lambda kv: kv.init("w", np.zeros(1)))
        cluster.stores[1].push("w", np.ones(1))
        print(*(node.process.pid for node in cluster._services.nodes.values()), flush=True)
        {ending}
    """)
    assert result.returncode == (0 if ending == "pass" else -9), result.stderr
    scheduler, server = result.stdout.split()
    wait_until(lambda: not is_running(scheduler) and not is_running(server))
