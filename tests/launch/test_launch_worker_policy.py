"""What a worker's death leads to under `wait` and `shrink`."""

import select
import subprocess

import pytest

from launching import DEADLINE, THROUGH_AGENTS, by_life, remarks

pytestmark = pytest.mark.release_only

WAIT = "--on-worker-death=wait"
SHRINK = "--on-worker-death=shrink"
UNSTARTED = "while :; do echo 'waiting to start: 1 worker' >&2; sleep 0.05; done"


def test_wait_restarts_a_worker_until_it_finishes(launcher):
    cases = "worker0.1) kill -9 $$;; worker0.2) exit 3;; worker0.3) touch end;;"
    result = launcher.run(by_life(cases, WAIT, "--max-restarts=1"))
    assert result.returncode == 0
    assert remarks(result) == [
        "worker 0 was killed by signal 9 (Killed). Restarting it.",
        "worker 0 exited with status 3. Restarting it in 0.25 s.",
    ]


def test_wait_gives_up_on_a_crash_loop(launcher):
    cases = "worker0.4) ready; exit 3;; worker0.*) exit 3;; *) await_exit worker0;;"
    result = launcher.run(by_life(cases, WAIT))
    assert (result.returncode, len(launcher.lives("worker0"))) == (3, 4)


@pytest.mark.parametrize(
    "scheduler",
    ["echo 'job failed: why' >&2; touch over; await_exit worker0", "ready; touch over"],
    ids=["failed", "complete"],
)
def test_wait_restarts_no_worker_of_a_job_that_is_over(launcher, scheduler):
    cases = f"""
        scheduler.1) {scheduler};;
        worker0.1) await_file over; [ -e scheduler.ready ] && await_exit scheduler; ready; exit 3;;
        *) ;;
    """
    result = launcher.run(by_life(cases, WAIT))
    assert (result.returncode, len(launcher.lives("worker0"))) == (3, 1)


@pytest.mark.parametrize(
    ("outcome", "status"),
    [
        ("exit 0", 0),
        ("exit 1", 1),
        ("echo 'job failed at worker 1: it was the last' >&2; exit 1", 4),
    ],
)
def test_shrink_goes_on_and_takes_the_schedulers_outcome(launcher, outcome, status):
    cases = f"""
        worker0.1) ready; kill -9 $$;;
        worker1.1) await_noted worker0; ready; exit 4;;
        scheduler.1) await_noted worker1; touch end; {outcome};;
    """
    result = launcher.run(by_life(cases, SHRINK, workers=2))
    assert result.returncode == status
    assert remarks(result)[:2] == [
        "worker 0 was killed by signal 9 (Killed). The job goes on without it.",
        "worker 1 exited with status 4. The job goes on without it.",
    ]


def test_shrink_waits_aloud_for_outsiders_and_still_restarts_servers(launcher):
    cases = """
        worker0.1) ;;
        server0.1) await_file go; kill -9 $$;;
        server0.2) touch end;;
        scheduler.1) await_file end; echo complete;;
    """
    process = launcher.start(by_life(cases, SHRINK))
    assert select.select([process.stderr], [], [], DEADLINE)[0]
    assert b"Waiting for the scheduler" in process.stderr.readline()
    # Longer, in all, than the grace that follows the workers under the other policies.
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1.1)

    (launcher.folder / "go").touch()

    assert process.communicate(timeout=DEADLINE)[0] == b"[scheduler] complete\n"
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("cases", "status", "remark"),
    [
        ("worker*) ;;", 0, "the job never started"),
        ("worker0.1) exit 3;; worker1.1) exec sleep 60;;", 3, "worker 0 exited with status 3"),
    ],
)
def test_shrink_ends_a_job_whose_workers_never_joined(launcher, cases, status, remark):
    result = launcher.run(by_life(f"scheduler.1) {UNSTARTED};; {cases}", SHRINK, workers=2))
    assert result.returncode == status
    assert remarks(result)[-1].startswith(remark)


@pytest.mark.long
def test_shrink_waits_for_a_working_worker_but_not_for_a_frozen_one(launcher):
    cases = """
        worker0.1) kill -STOP $$; sleep 60;;
        worker1.1) await_exit scheduler; echo evaluated;;
        *) ready;;
    """
    result = launcher.run(by_life(cases, SHRINK, workers=2))
    assert (result.returncode, result.stdout) == (0, "[worker 1] evaluated\n")


def test_shrink_does_not_wait_for_a_scheduler_restarted_after_the_end(launcher):
    cases = "scheduler.1) kill -9 $$;; scheduler.2) exec sleep 60;; *) await_file scheduler.2;;"
    assert launcher.run(by_life(cases, SHRINK)).returncode == 0


CLOSED = "echo 'I0101 x.cc:1] worker 0 (host a, pid 1) has closed its store' >&2; touch closed"


def test_wait_does_not_restart_a_worker_that_fails_after_closing(launcher):
    cases = f"scheduler.1) {CLOSED}; await_file end;; worker0.1) await_file closed; exit 3;;"
    result = launcher.run(by_life(cases, WAIT, workers=2))
    assert (result.returncode, len(launcher.lives("worker0"))) == (3, 1)


@pytest.mark.parametrize("fleet", [[], THROUGH_AGENTS], ids=["local", "agents"])
@pytest.mark.parametrize(
    "replacement",
    [
        "echo 'worker 0 has closed its store, which is for good.' >&2; exit 1",
        "echo 'error: the job is over.' >&2; exit 1",
        "while :; do echo 'waiting to start: it has not answered for 2 s' >&2; sleep 0.1; done",
    ],
    ids=["refused", "told of the end", "finds nobody"],
)
def test_wait_blames_the_worker_whose_replacement_came_too_late(launcher, fleet, replacement):
    cases = f"worker0.1) echo boom; exit 3;; worker0.2) touch end; {replacement};;"
    result = launcher.run(by_life(cases, WAIT, *fleet))
    assert (result.returncode, len(launcher.lives("worker0"))) == (3, 2)
    assert result.stderr.endswith("worker 0 exited with status 3. Its last lines:\n    boom\n")


def test_wait_lets_a_replacement_work_on_after_the_job(launcher):
    cases = """
        worker0.1) exit 3;;
        worker0.2) echo 'waiting to start: it has not answered for 2 s' >&2; await_file go
            touch end; await_noted scheduler; echo evaluated;;
        scheduler.1) ready; await_file worker0.2; sleep 0.5; touch go; await_file end;;
    """
    result = launcher.run(by_life(cases, WAIT))
    assert (result.returncode, result.stdout) == (0, "[worker 0] evaluated\n")


@pytest.mark.parametrize(
    ("before", "status"),
    [(":", 3), ("echo 'x.cc:1] worker 0 is frozen. Rounds go on without it.' >&2", 0)],
    ids=["it had closed", "a newcomer had"],
)
def test_shrink_lets_the_others_finish_when_a_worker_fails_after_closing(launcher, before, status):
    cases = f"""
        scheduler.1) {before}; {CLOSED}; await_file end;;
        worker0.1) await_file closed; ready; exit 3;;
        worker1.1) await_noted worker0; sleep 2.1; echo trained; touch end;;
    """
    result = launcher.run(by_life(cases, SHRINK, workers=2))
    assert (result.returncode, result.stdout) == (status, "[worker 1] trained\n")
