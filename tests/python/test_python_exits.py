"""How a worker's process ends, and forks, in real jobs."""

import pytest

# Worker 0 reports what worker 1's ending means for it.
ENDING = """
    def train(kv):
        kv.init("w", np.zeros(1))
        if kv.rank == 1:
            {ending}
        try:
            print("went on", kv.pushpull("w", np.ones(1), np.empty(1)))
        except kvstore.Error as error:
            print(error.code.name, error)
            os._exit(0)

    def open_and_train():
        train(kvstore.create("dist_sync"))

    def train_a_global():
        global kv
        kv = kvstore.create("dist_sync")
        train(kv)

    form = sys.argv[1]
    if __name__ != "__main__":
        pass
    elif form == "with":
        with kvstore.create("dist_sync") as kv:
            train(kv)
    elif form == "local":
        open_and_train()
    elif form == "global":
        train_a_global()
    else:
        import multiprocessing
        method, _, scope = form.partition(" ")
        target = train_a_global if scope else open_and_train
        child = multiprocessing.get_context(method).Process(target=target)
        child.start()
        child.join()
        sys.exit(child.exitcode)
"""
WENT_ON = "went on [1.]"
FAILED_EXIT = "gave up: its process exited with a failure status"


@pytest.mark.parametrize(
    ("form", "ending", "status", "told"),
    [
        ("with", "sys.exit(0)", 0, WENT_ON),
        ("with", "sys.exit(3)", 3, "gave up: SystemExit: 3"),
        ("with", "1 / 0", 1, "gave up: ZeroDivisionError: division by zero"),
        ("local", "return", 0, WENT_ON),
        ("local", "sys.exit(0)", 0, WENT_ON),
        ("local", "sys.exit(3)", 3, FAILED_EXIT),
        ("local", "1 / 0", 1, "gave up: ZeroDivisionError: division by zero"),
        ("global", "return", 0, WENT_ON),
        ("global", "sys.exit()", 0, WENT_ON),
        ("global", "sys.exit(1)", 1, FAILED_EXIT),
        ("global", "raise SystemExit('no data')", 1, FAILED_EXIT),
        ("global", "os._exit(3)", 3, "exited without closing its store"),
        ("fork", "sys.exit(0)", 0, WENT_ON),
        ("fork", "sys.exit(3)", 3, FAILED_EXIT),
        ("fork", "1 / 0", 1, FAILED_EXIT),
        ("fork global", "return", 0, WENT_ON),
        ("spawn global", "return", 0, WENT_ON),
        ("spawn global", "sys.exit(3)", 3, FAILED_EXIT),
    ],
)
def test_the_others_learn_how_a_worker_ended(run_script, form, ending, status, told):
    result = run_script(ENDING.format(ending=ending), form, launch="-n 2 -s 1")
    assert told in result.stdout, result.stderr
    assert result.returncode == status, result.stderr


def test_a_dropped_store_leaves_while_its_program_goes_on(run_script):
    result = run_script(
        """
        import contextlib
        with contextlib.suppress(SystemExit):
            sys.exit(1)
        kv = kvstore.create("dist_sync")
        kv.init("w", np.zeros(1))
        if kv.rank == 1:
            del kv
            while not os.path.exists("trained"):
                time.sleep(0.01)
        else:
            print(kv.pushpull("w", np.ones(1), np.empty(1)))
            open("trained", "w").close()
        """,
        launch="-n 2 -s 1",
    )
    assert (result.returncode, result.stdout) == (0, "[worker 0] [1.]\n"), result.stderr


def test_a_clean_exit_finishes_the_transfers_after_the_interpreter_has_gone(run_script):
    result = run_script(
        """
        kv = kvstore.create("dist_sync")
        kv.set_optimizer("add")
        kv.init("w", np.zeros(1 << 20))
        if kv.rank == 1:
            for _ in range(3):
                kv.push("w", np.full(1 << 20, 10.0), async_op=True)
            sys.exit(0)
        time.sleep(0.5)
        for _ in range(4):
            kv.push("w", np.ones(1 << 20))
        print(set(kv.pull("w").tolist()))
        """,
        launch="-n 2 -s 1",
    )
    assert (result.returncode, result.stdout) == (0, "[worker 0] {34.0}\n"), result.stderr


@pytest.mark.parametrize("others", ["have finished", "still train"])
def test_under_wait_a_failure_after_closing_ends_the_job(run_script, others):
    result = run_script(
        """
        with kvstore.create("dist_sync") as kv:
            kv.init("w", np.zeros(1))
            while kv.rank == 0 and sys.argv[1] == "still train":
                kv.push("w", np.ones(1)).wait()
                time.sleep(0.05)
            time.sleep(0.2 * kv.rank)
        if kv.rank == 1:
            print("cannot write the report", flush=True)
            os._exit(7)
        """,
        others,
        launch="-n 2 -s 1 --on-worker-death wait",
        variables={"KVSTORE_TIMEOUT": "600"},
    )
    assert result.returncode == 7, result.stderr
    assert "exited with status 7. Its last lines:\n    cannot write the report" in result.stderr


def test_under_shrink_a_failure_after_closing_is_the_jobs_status(run_script):
    result = run_script(
        """
        with kvstore.create("dist_sync") as kv:
            kv.init("w", np.zeros(1))
            kv.push("w", np.ones(1)).wait()
        print("finished", flush=True)
        os._exit(3 * kv.rank)
        """,
        launch="-n 2 -s 1 --on-worker-death shrink",
    )
    assert (result.returncode, result.stdout.count("finished")) == (3, 2), result.stderr


def test_a_job_that_loses_every_copy_resumes_from_its_checkpoint(run_script):
    script = """
        if os.environ["DMLC_ROLE"] != "worker":
            with open(os.environ["KVLAUNCH_NODE"], "w") as file:
                print(os.getpid(), file=file)
            os.execvp("kvstored", ["kvstored"])

        path, attempt = sys.argv[1], os.environ["KVLAUNCH_ATTEMPT"]
        with kvstore.create("dist_sync") as kv:
            w = np.linspace(0, 1, 1 << 18)
            kv.set_optimizer("adam", lr=0.1)
            kv.init("w", w)
            if os.path.exists(path):
                kv.load(path)
            kv.pull("w", w)
            first = kv.resume("w").steps
            for step in range(first, 12):
                kv.save_every(5, step, path)
                if (path, attempt, kv.rank, step) == ("disturbed", "0", 0, 7):
                    servers = [int(open(f"server {rank}").read()) for rank in (0, 1)]
                    for number in (19, 9):
                        for pid in servers:
                            os.kill(pid, number)
                kv.pushpull("w", np.sin(w + step + kv.rank), w)
            if kv.rank == 0:
                import hashlib
                print(attempt, first, hashlib.sha256(w).hexdigest())
        """
    launch = "-n 2 -s 2 --same-command --job-restarts 1"
    calm, disturbed = (run_script(script, path, launch=launch) for path in ("calm", "disturbed"))
    assert (calm.returncode, disturbed.returncode) == (0, 0), calm.stderr + disturbed.stderr
    assert "No copy is left" in disturbed.stderr
    assert disturbed.stdout == calm.stdout.replace("] 0 0 ", "] 1 5 ") != calm.stdout


@pytest.mark.parametrize("ending", ["fall off", "exit"])
def test_exit_waits_for_callbacks_and_not_for_daemon_threads(run_script, ending):
    result = run_script(
        """
        import contextlib, itertools, threading
        kv = kvstore.create("dist_sync")
        kv.set_optimizer("add")
        kv.init(["w", "idle"], [np.zeros(1), np.zeros(1)])
        reader = kvstore.connect("job")
        local = kvstore.create(updaters={"slow": kvstore.Updater(lambda _: time.sleep(0.001))})
        local.set_optimizer("slow")
        local.init("w", np.zeros(1))

        def repeat(call):
            while True:
                with contextlib.suppress(kvstore.Error):
                    call()
                time.sleep(0)

        for call in (
            lambda: kv.pull("idle"),
            lambda: reader.pull_newer("idle", np.empty(1), 0, 600),
            lambda: local.push("w", np.ones(1)),
        ):
            threading.Thread(target=repeat, args=(call,), daemon=True).start()

        def report(future):
            time.sleep(0.1)
            print(future.wait())

        time.sleep(0.3 * kv.rank)
        kv.pushpull("w", np.ones(1), np.empty(1), async_op=True).add_done_callback(report)
        if sys.argv[1] == "exit":
            sys.exit(0)
        """,
        ending,
        launch="-n 2 -s 1 --job-file job",
    )
    assert sorted(result.stdout.splitlines()) == ["[worker 0] [2.]", "[worker 1] [2.]"]
    assert result.returncode == 0, result.stderr
    assert "[worker" not in result.stderr


def test_forked_children_do_no_harm(run_script):
    result = run_script(
        """
        import gc, multiprocessing, threading

        def load(_):
            for call in (lambda: kv.pull("w"), future.wait, kv.barrier, lambda: reader.pull("w")):
                try:
                    call()
                except kvstore.Error as error:
                    assert "forked child" in str(error), error
                else:
                    raise AssertionError("no error")
            with kvstore.connect("job") as own:
                return kv.rank, own.pull("fixed").item()

        with kvstore.create("dist_sync") as kv, kvstore.connect("job") as reader:
            w, gradient = np.zeros(1 << 18), kv.allocate([1 << 18], "float64")
            gradient[:] = 1
            kv.set_optimizer("add")
            kv.init(["w", "fixed"], [w, np.full(1, 7.0)])
            for step in range(4):
                future = kv.pushpull("w", gradient, w, async_op=True)
                future.add_done_callback(lambda _: None)
                if step == 0:
                    with multiprocessing.get_context("fork").Pool(1) as pool:
                        assert pool.map(load, [0]) == [(kv.rank, 7)]
                elif (child := os.fork()) == 0:
                    del future, gradient
                    gc.collect()
                    if step == 1:
                        kv.close()
                    # Through the `with` blocks, atexit and the library's destructors.
                    sys.exit(step - 1)
                else:
                    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == step - 1
                future.wait()
            print(set(w.tolist()))
        """,
        launch="-n 2 -s 2 --job-file job",
        variables={"PYTHONWARNINGS": "ignore::DeprecationWarning"},
    )
    assert sorted(result.stdout.splitlines()) == ["[worker 0] {8.0}", "[worker 1] {8.0}"]
    assert result.returncode == 0, result.stderr
    assert "[worker" not in result.stderr


@pytest.mark.parametrize("ending", ["kv.close()", "kv.abort('no')", "os.kill(os.getpid(), 9)"])
def test_a_child_that_lives_on_does_not_hide_its_parents_end(run_script, ending):
    result = run_script(
        f"""
        kv = kvstore.create("dist_sync")
        kv.init("w", np.zeros(1))
        if kv.rank == 1:
            if os.fork() == 0:
                time.sleep(100)
            {ending}
        else:
            print(kv.pushpull("w", np.ones(1), np.empty(1)))
        """,
        launch="-n 2 -s 1 --on-worker-death shrink",
        variables={"KVSTORE_HEARTBEAT_TIMEOUT": "100"},
    )
    assert (result.returncode, result.stdout) == (0, "[worker 0] [1.]\n"), result.stderr


def test_a_restarted_worker_and_a_killed_server_lose_nothing(run_script):
    result = run_script(
        """
        if os.environ["DMLC_ROLE"] != "worker":
            with open(os.environ["KVLAUNCH_NODE"], "w") as file:
                print(os.getpid(), file=file)
            os.execvp("kvstored", ["kvstored"])

        with kvstore.create("dist_sync") as kv:
            w = np.zeros(1 << 18)
            kv.set_optimizer("add")
            kv.init("w", w)
            table = kv.table("t", 1, dtype="float64")
            for step in range(kv.resume(["w", "t"]).steps, 12):
                table.push(range(100), np.ones((100, 1)))
                future = kv.pushpull("w", np.ones_like(w), w, async_op=True)
                if (kv.rank, step) == (0, 3):
                    os.kill(int(open("server 1").read()), 9)
                if (kv.rank, step, kv.restarted) == (1, 8, False):
                    os.kill(os.getpid(), 9)
                future.wait()
            print(kv.restarted, set(w.tolist()), set(table.pull(range(100))[:, 0].tolist()))
        """,
        launch="-n 2 -s 2 --same-command --on-worker-death wait",
    )
    assert sorted(result.stdout.splitlines()) == [
        "[worker 0] False {24.0} {24.0}",
        "[worker 1] True {24.0} {24.0}",
    ], result.stderr
    assert "server 1 was killed" in result.stderr
    assert result.returncode == 0


def test_a_fenced_server_is_restarted_though_its_exception_is_not_caught(run_script):
    result = run_script(
        """
        import pathlib, signal
        if os.environ.get("DMLC_SERVER_ID") == "0":
            pathlib.Path("pid").write_text(str(os.getpid()))
        if kvstore.run_service_role():
            sys.exit()
        with kvstore.create("dist_sync") as kv:
            pid = int(pathlib.Path("pid").read_text())
            for number, servers in [(signal.SIGSTOP, 1), (signal.SIGCONT, 2)]:
                os.kill(pid, number)
                while kv.num_servers != servers:
                    time.sleep(0.01)
        """,
        launch="-n 1 -s 2 --same-command",
    )
    assert result.returncode == 0, result.stderr
    remark = "server 0 exited with status 1. Restarting it.\n    kvstore.Error: server 0 was fenced"
    assert remark in result.stderr
