import contextlib
import os
import subprocess

import pytest

from namespaces import Namespaces
from nodes import Job
from survivors import LaunchedJob, SurvivorJob


@pytest.fixture
def job(build_dir, tmp_path):
    job = Job(build_dir, tmp_path)
    yield job
    job.clean_up()


@pytest.fixture
def new_job(build_dir, tmp_path_factory):
    """Makes SurvivorJobs, none of whose nodes has started."""
    with contextlib.ExitStack() as jobs:

        def make(scenario, kind=SurvivorJob, **options):
            job = kind(build_dir, tmp_path_factory.mktemp("job"), scenario, **options)
            jobs.callback(job.clean_up)
            return job

        yield make


@pytest.fixture
def launch(new_job):
    """Starts a LaunchedJob."""

    def start(scenario, *flags, **options):
        job = new_job(scenario, LaunchedJob, **options)
        job.launch(flags)
        return job

    return start


@pytest.fixture
def namespaces():
    with contextlib.closing(Namespaces()) as made:
        yield made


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
