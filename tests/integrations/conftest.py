"""Tests with others' heavy packages. scripts/environment makes each folder's environment."""

import os
import shlex
import subprocess
import sys

import pytest


def pytest_configure(config):
    sys.path.insert(0, str(config.getoption("--build-dir").resolve() / "python"))
    # Packages are installed uncompiled, and each process would otherwise compile them again.
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_sessionfinish(session, exitstatus):
    """A run in which every test was skipped exits 77, which scripts/test reports as skipped."""
    stats = session.config.pluginmanager.get_plugin("terminalreporter").stats
    healthy = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    if healthy and stats.get("skipped") and not stats.get("passed"):
        session.exitstatus = 77


@pytest.fixture(scope="session")
def run():
    """Runs a command that finds nothing through our paths, and checks its exit status."""

    def run_command(*command, cwd=None, fails=False, timeout=300, **variables):
        inherited = os.environ.keys() - {"LD_LIBRARY_PATH", "PYTHONPATH"}
        env = {name: os.environ[name] for name in inherited} | variables
        result = subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
        )
        report = f"{shlex.join(map(str, command))}\n{result.stdout}{result.stderr}"
        assert (result.returncode != 0) == fails, report
        return result

    return run_command
