import os
import subprocess

import pytest

from nodes import Job


@pytest.fixture
def job(build_dir, tmp_path):
    job = Job(build_dir, tmp_path)
    yield job
    job.clean_up()


@pytest.fixture(scope="session")
def kvlaunch(build_dir):
    """Runs a built program, named from the build folder, under kvlaunch."""

    def run(program, *arguments, workers=2, servers=2, flags=(), seconds=120, **variables):
        launcher = [build_dir / "bin" / "kvlaunch", "-n", str(workers), "-s", str(servers), *flags]
        return subprocess.run(
            [*launcher, build_dir / program, *arguments],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=seconds,
            check=False,
        )

    return run
