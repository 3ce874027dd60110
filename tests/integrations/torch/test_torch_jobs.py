"""Scripts under kvlaunch."""

import re
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from snippets import run_snippets

ROOT = Path(__file__).parents[3]


@pytest.fixture
def kvlaunch(build_dir):
    return [build_dir / "bin/kvlaunch", "-n", "2", "-s", "2"]


def output_of(process):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    return output


def test_a_replaced_worker_repeats_no_step_and_loses_none(start, kvlaunch):
    script = Path(__file__).with_name("replaced_worker.py")
    output = output_of(start(*kvlaunch, "--on-worker-death", "wait", sys.executable, script))
    assert "[worker 0] from step 8\n" in output
    # Step n has the rate n + 1. The mean gradient is 2, or 3 while rank 1 trains alone.
    assert output.count(f"ended with {{{-(2.0 * sum(range(1, 13)) + 4 + 5)}}}\n") == 2, output
    assert "The lowest rank's settings apply" not in output


def test_dlrm_survives_a_server_resumes_and_exports(start, kvlaunch, build_dir, tmp_path):
    def train(checkpoint):
        script = ROOT / "examples/dlrm/train.py"
        flags = [
            "--epochs",
            "3",
            "--steps",
            "80",
            "--tensorboard",
            tmp_path / f"{checkpoint}-plots",
        ]
        return *kvlaunch, sys.executable, script, checkpoint, *flags

    def result(label, output):
        return re.search(f"{label}: (test log loss .*)", output)[1]

    expected = result("trained", output_of(start(*train("undisturbed"))))
    assert float(re.search(r"AUC ([\d.]+)", expected)[1]) > 0.72
    losses = EventAccumulator(str(tmp_path / "undisturbed-plots")).Reload().Scalars("train/loss")
    assert [loss.step for loss in losses] == list(range(1, 241))
    assert losses[-1].value < losses[0].value

    # This kills a server after the first epoch, and we stop the job after the second.
    job = start(sys.executable, ROOT / "scripts/kill_server.py", *train("disturbed"))
    output = ""
    for line in job.stdout:
        output += line
        if "epoch 2/3" in line:
            job.terminate()
    assert "killed server 0" in output and "failing over" in output and "trained" not in output, (
        output
    )

    output = output_of(start(*train("disturbed")))
    assert "resuming at step 160" in output
    assert result("trained", output) == expected

    output_of(start(build_dir / "bin/kvctl", "checkpoint", "export", "disturbed", "export"))
    output = output_of(start(sys.executable, ROOT / "examples/dlrm/predict.py", "export"))
    assert result("exported", output) == expected


def test_the_manual(build_dir, tmp_path):
    run_snippets("docs/guides/pytorch.md", build_dir, tmp_path)
