"""A worker's forked child, such as a data loader, holds nothing of the worker's peers."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from nodes import Job, Node

pytestmark = pytest.mark.release_only

# Worker 1 forks after its first pulls. The child checks that it still shares `gradient`.
WORKER = """
import os, time, numpy as np, kvstore

kv = kvstore.create("dist_sync")
w, gradient = np.zeros(1 << 20, np.float32), kv.allocate([1 << 20], "float32")
gradient[:] = 1
kv.set_optimizer("add")
kv.init("w", w)
for _ in range(2):
    kv.pushpull("w", gradient, w)
if kv.rank == 1:
    if os.fork() == 0:
        assert gradient.sum() == 1 << 20
        print("child", os.getpid(), "is up", flush=True)
    time.sleep(120)
    os._exit(0)
kv.pushpull("w", gradient, w)
print("went on to", w[0], flush=True)
kv.close()
"""


class PythonJob(Job):
    def command(self, name: str, scenario: str) -> list[str]:
        if name.startswith("worker"):
            return [sys.executable, "-c", WORKER]
        return super().command(name, scenario)


def descriptors_of(pid: int) -> list[str]:
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return targets


def shared_files_of(pid: int) -> set[int]:
    """The inodes of the memfds that it has mapped or open."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    inodes = {int(line.split()[4]) for line in lines if "memfd:" in line}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:" in os.readlink(link):
                inodes.add(link.stat().st_ino)
    return inodes


@pytest.fixture(params=["shm", "tcp", "zmq"])
def forked(request, build_dir: Path, tmp_path: Path) -> Iterator[tuple[Job, Node, int]]:
    job = PythonJob(build_dir, tmp_path)
    job.variables |= {
        "PYTHONPATH": build_dir / "python",
        "KVSTORE_ON_WORKER_DEATH": "shrink",
        # So only a closed connection can tell of a death in time.
        "KVSTORE_HEARTBEAT_TIMEOUT": 200,
    }
    if request.param != "shm":
        job.variables |= {"KVSTORE_SHM": 0, "KVSTORE_VAN": request.param}
    with contextlib.ExitStack() as stack:
        stack.callback(job.clean_up)
        job.start_the_rest()
        parent = job.nodes["worker 1"]
        child = int(parent.await_match(r"child (\d+) is up")[1])
        stack.callback(os.kill, child, signal.SIGKILL)
        yield job, parent, child


def test_a_child_holds_no_memory_of_peers_and_hides_no_death(forked) -> None:
    job, parent, child = forked
    # The one is the worker's own arena, which has `gradient`.
    in_use = "KVSTORE_SHM" not in job.variables
    assert len(shared_files_of(child)) == (1 if in_use else 0)
    assert (len(shared_files_of(parent.process.pid)) > 4) == in_use
    assert [target for target in descriptors_of(child) if target.startswith("socket:")] == []

    parent.kill()
    job.nodes["worker 0"].await_log("went on to 5.0")
