"""The exit status, and which node is blamed."""

import signal

import pytest

from launching import every_role

pytestmark = pytest.mark.release_only


def run_cases(launcher, cases, **options):
    """Runs two workers and a server. Nodes without a branch in `cases` exit 0."""
    return launcher.run(every_role(f"case $NODE in {cases} esac", workers=2), **options)


def report(result):
    return result.stderr[result.stderr.index("kvlaunch: ") :]


def test_success_is_silent(launcher):
    result = run_cases(launcher, "")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_workers_may_outlast_the_services_and_each_other(launcher):
    result = run_cases(launcher, "worker1) sleep 2.5; echo finished;;")
    assert (result.returncode, result.stdout) == (0, "[worker 1] finished\n")


def test_services_that_were_never_used_are_stopped(launcher):
    result = run_cases(launcher, "scheduler|server0) sleep 60;;")
    assert (result.returncode, result.stderr) == (0, "")
    assert launcher.living() == []


@pytest.mark.parametrize(("node", "status"), [("scheduler", 5), ("server 0", 2)])
def test_a_service_that_fails_after_the_workers_counts(launcher, node, status):
    failure = f"await_exit worker0; await_exit worker1; exit {status}"
    result = run_cases(launcher, f"worker*) ready;; {node.replace(' ', '')}) {failure};;")
    assert result.returncode == status
    assert report(result) == f"kvlaunch: {node} exited with status {status}. It printed nothing.\n"


def test_a_failure_stops_the_job_and_shows_the_last_lines(launcher):
    result = run_cases(launcher, "worker1) printf why >&2; seq 100; exit 3;; *) sleep 60;;")
    assert result.returncode == 3
    assert report(result).splitlines() == [
        "kvlaunch: worker 1 exited with status 3. Its last lines:",
        *(f"    {number}" for number in range(91, 101)),
        "    why",
    ]
    assert launcher.living() == []


def test_the_earliest_is_blamed_and_others_get_to_print(launcher):
    cases = "worker1) ready; exit 3;; worker0) await_exit worker1; echo me too; exit 1;;"
    result = run_cases(launcher, cases)
    assert (result.returncode, result.stdout) == (3, "[worker 0] me too\n")


def test_a_killed_node_is_blamed_before_an_earlier_one(launcher):
    result = run_cases(
        launcher, "worker0) ready; exit 1;; server0) await_exit worker0; kill -9 $$;;"
    )
    assert result.returncode == 137
    assert report(result).startswith("kvlaunch: server 0 was killed by signal 9")


def test_the_node_that_the_scheduler_names_is_blamed_first(launcher):
    cases = """
        scheduler) echo 'E0101 x.cc:1] job failed at worker 1: it threw' >&2; ready; exit 1;;
        server0) await_exit scheduler; ready; kill -9 $$;;
        worker1) await_exit scheduler; await_exit server0; exit 7;;
    """
    result = run_cases(launcher, cases)
    assert result.returncode == 7
    assert report(result).startswith("kvlaunch: worker 1 exited with status 7")


@pytest.mark.parametrize(
    "cases",
    [
        "scheduler) echo 'job failed at worker 1: it left' >&2; exit 4;;",
        "scheduler) ready; exit 4;; worker1) await_exit scheduler; "
        "echo 'job failed at worker 1: so I hear' >&2; exit 1;;",
    ],
    ids=["named but exits 0", "named by a worker"],
)
def test_other_accusations_do_not_count(launcher, cases):
    assert run_cases(launcher, cases).returncode == 4


def test_a_frozen_node_that_the_scheduler_names_is_blamed(launcher):
    cases = """
        server0) ready; kill -STOP $$; sleep 60;;
        scheduler) await_file server0.ready; echo 'job failed at server 0: silent' >&2; exit 1;;
    """
    result = run_cases(launcher, cases)
    assert result.returncode == 143
    assert report(result).startswith("kvlaunch: server 0 made the job fail, and had to be stopped")
    assert launcher.living() == []


def test_statuses_survive_a_parent_that_ignores_sigchld(launcher):
    def ignore_sigchld():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    assert run_cases(launcher, "worker0) exit 3;;", preexec_fn=ignore_sigchld).returncode == 3


def test_a_node_that_signals_its_group_hits_only_itself(launcher):
    result = run_cases(launcher, "worker0) trap '' TERM; kill 0; ready;; *) await_exit worker0;;")
    assert result.returncode == 0
