"""What `scripts/demo --kill-server` runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from survivors import DETECTED

KILL_SERVER = Path(__file__).parents[2] / "scripts" / "kill_server.py"


@pytest.mark.release_only
def test_mlp_ends_with_the_plain_checksum(build_dir):
    job = [build_dir / "bin" / "kvlaunch", "-n", "2", "-s", "2", build_dir / "bin" / "mlp"]

    def train(*wrapper):
        command = [*wrapper, *job, "--epochs", "2"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=280)
        assert result.returncode == 0, result.stderr
        return re.search(r"weight checksum: (\w+)", result.stdout)[1], result.stderr

    checksum, log = train(sys.executable, KILL_SERVER)
    assert DETECTED in log
    assert checksum == train()[0]
