"""The helper behind `scripts/demo --kill-server`."""

import signal
import sys
from pathlib import Path

import pytest

from launching import DEADLINE, by_life, every_role

pytestmark = pytest.mark.release_only

HELPER = [sys.executable, Path(__file__).parents[2] / "scripts" / "kill_server.py"]


@pytest.mark.parametrize(
    ("line", "arguments", "status"),
    [
        ("epoch 3/10: loss", [], 0),
        ("epoch 1/3: loss", [], 3),
        ("training 784", ["mlp", "--epochs=1"], 0),
    ],
)
def test_one_server_is_killed_and_the_rest_passes_through(launcher, line, arguments, status):
    cases = f"""
        worker0.1) await_file server0.1; echo {line}; await_file server0.2
            echo epoch 4/10: loss; touch end; exit {status};;
    """
    result = launcher.run([*by_life(cases), *arguments], wrapper=HELPER)
    assert result.returncode == status
    assert result.stdout == f"[worker 0] {line}\n[worker 0] epoch 4/10: loss\n"
    killed, _ = launcher.lives("server0")
    assert f"killed server 0 (pid {killed})" in result.stderr


def test_killing_nothing_is_a_failure(launcher):
    result = launcher.run(every_role("echo epoch 2/10: loss"), wrapper=HELPER)
    assert result.returncode == 1
    assert "no server was killed" in result.stderr


def test_a_signal_reaches_the_job(launcher):
    process = launcher.start(every_role("echo up; exec sleep 60"), wrapper=HELPER)
    process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    assert process.wait(DEADLINE) == 143
    assert launcher.living() == []
