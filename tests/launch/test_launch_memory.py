"""Which deaths are put down to memory. Files like the kernel's stand in for a real kill."""

import re
import shutil
import sys

import pytest

from launching import THROUGH_AGENTS, by_life, remarks

pytestmark = pytest.mark.release_only

V1 = "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory\n"
V2 = "46 36 0:42 / /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw,nsdelegate\n"
# /proc/self/cgroup, /proc/self/mountinfo, the counter, and how sure it makes the launcher.
KERNELS = {
    "v1": (
        "5:cpu:/\n4:memory:/a:b\n0::/\n",
        V2 + V1.format("/"),
        "sys/fs/cgroup/memory/a:b/memory.oom_control",
        "probably",
    ),
    "v1 in a container": (
        "4:memory:/docker/1\n",
        V1.format("/docker/1"),
        "sys/fs/cgroup/memory/memory.oom_control",
        "probably",
    ),
    "v2": ("0::/job/step\n", V2, "sys/fs/cgroup/job/step/memory.events", "probably"),
    "v2 in a parent": ("0::/job/step\n", V2, "sys/fs/cgroup/job/memory.events", "probably"),
    "no counter of its own": ("0::/\n", V2, "proc/vmstat", "perhaps"),
}
KILLED = "server 0 was killed by signal 9 (Killed)"


def make_kernel(root, name):
    groups, mounts, counter, _ = KERNELS[name]
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
    files |= dict.fromkeys([counter, "proc/vmstat"], "oom_kill_disable 0\noom_kill 7\n")
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return root / counter


def count_kill(counter):
    return f"echo oom_kill $$ > {counter}.new; mv {counter}.new {counter}"


def run_on(launcher, root, arguments):
    """Agents run the same program, so they read `root` too."""
    program = launcher.folder / "kvlaunch"
    program.write_text(
        f"import pathlib, sys\nsys.path[0] = {str(launcher.program)!r}\n"
        f"from kvlaunch import cli, oom\noom.ROOT = pathlib.Path({str(root)!r})\ncli.main()\n"
    )
    return launcher.run(arguments, program=program, wrapper=[sys.executable])


@pytest.mark.parametrize(
    ("kernel", "fleet"), [*((name, []) for name in KERNELS), ("v2", THROUGH_AGENTS)]
)
def test_a_kill_that_the_kernel_counted_is_explained(launcher, tmp_path, kernel, fleet):
    counter = make_kernel(tmp_path / "root", kernel)
    cases = f"server0.1) {count_kill(counter)}; kill -9 $$;; server0.2) kill -9 $$;; "
    result = run_on(launcher, tmp_path / "root", by_life(f"{cases} server0.3) touch end;;", *fleet))
    first, second = remarks(result)
    assert first.startswith(f"{KILLED}, {KERNELS[kernel][-1]} for lack of memory: the kernel")
    assert second == f"{KILLED}. Restarting it in 0.25 s."


@pytest.mark.parametrize(
    ("counted_in", "death", "said"),
    [
        ("proc/vmstat", "kill -9 $$", False),
        (KERNELS["v2"][2], "kill $$", False),
        (KERNELS["v2"][2], "exit 137", True),
    ],
    ids=["another group's kill", "another signal", "below a shell"],
)
def test_the_report_of_a_failure_follows_the_evidence(launcher, tmp_path, counted_in, death, said):
    make_kernel(tmp_path / "root", "v2")
    cases = f"worker0.1) {count_kill(tmp_path / 'root' / counted_in)}; touch end; {death};;"
    result = run_on(launcher, tmp_path / "root", by_life(cases))
    assert result.returncode in (137, 143)
    assert ("lack of memory" in result.stderr) == said


def test_a_node_that_never_fits_is_not_restarted_without_end(launcher, tmp_path):
    counter = make_kernel(tmp_path / "root", "v2")
    cases = f"worker0.*) echo oom_kill 1${{LIFE#*.}} > {counter}; kill -9 $$;;"
    flags = ["--on-worker-death=wait", "--max-restarts=1"]
    result = run_on(launcher, tmp_path / "root", by_life(cases, *flags))
    assert (result.returncode, len(launcher.lives("worker0"))) == (137, 2)
    assert re.match("worker 0 was killed .* for lack of memory", remarks(result)[-1])


def test_an_old_kill_or_a_missing_counter_explains_nothing(launcher, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(launcher.program)
    from kvlaunch import oom

    counter = make_kernel(tmp_path / "root", "v2")
    monkeypatch.setattr(oom, "ROOT", tmp_path / "root")
    watch = oom.OomWatch(now=0)
    counter.write_text("oom_kill 8\n")
    watch.sample(now=100)
    assert watch.explain_kill(now=110)
    assert not watch.explain_kill(now=200)
    shutil.rmtree(tmp_path / "root")
    assert not oom.OomWatch(now=0).explain_kill(now=1)
