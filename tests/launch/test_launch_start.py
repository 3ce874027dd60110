"""What each node is given, and what is refused before any starts."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from launching import every_role

pytestmark = pytest.mark.release_only

PRINT_ENVIRONMENT = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


def environments(result):
    assert result.returncode == 0, result.stderr
    lines = (line[1:].split("] ", 1) for line in result.stdout.splitlines())
    return {node: json.loads(text) for node, text in lines}


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def run_lone_copy(launcher, arguments, path):
    """Runs a kvlaunch in bin/ through a link, with `path` as all of PATH."""
    (launcher.folder / "bin").mkdir(exist_ok=True)
    link = launcher.folder / "link"
    link.symlink_to(shutil.copy(launcher.program, launcher.folder / "bin"))
    return launcher.run(arguments, wrapper=[sys.executable], program=link, env={"PATH": str(path)})


def test_each_node_gets_its_role_and_rank(launcher):
    nodes = environments(launcher.run(["-n", "2", "-s", "3", "--same-command", *PRINT_ENVIRONMENT]))

    assert {
        node: (env["DMLC_ROLE"], env.get("DMLC_SERVER_ID"), env.get("DMLC_WORKER_ID"))
        for node, env in nodes.items()
    } == {
        "scheduler": ("scheduler", None, None),
        "server 0": ("server", "0", None),
        "server 1": ("server", "1", None),
        "server 2": ("server", "2", None),
        "worker 0": ("worker", None, "0"),
        "worker 1": ("worker", None, "1"),
    }
    for env in nodes.values():
        assert (env["DMLC_NUM_WORKER"], env["DMLC_NUM_SERVER"]) == ("2", "3")
        assert env["DMLC_PS_ROOT_URI"] == "127.0.0.1"
        assert env["DMLC_PS_ROOT_PORT"] == nodes["scheduler"]["DMLC_PS_ROOT_PORT"]


def test_servers_default_to_the_number_of_workers(launcher):
    result = launcher.run(["--num-workers", "3", "--same-command", "printenv", "DMLC_NUM_SERVER"])
    assert "[server 2] 3" in result.stdout.splitlines()


def test_misleading_variables_are_removed_and_others_kept(launcher):
    misleading = ["DMLC_NODE_HOST", "DMLC_INTERFACE", "DMLC_USE_KUBERNETES", "KVSTORE_BIND"]
    misleading += ["KVSTORE_ADVERTISE", "DMLC_WORKER_ID", "DMLC_SERVER_ID", "DMLC_ROLE"]
    inherited = dict.fromkeys([*misleading, "PORT", "KVSTORE_TIMEOUT"], "inherited")

    nodes = environments(
        launcher.run(["-n", "1", "--same-command", *PRINT_ENVIRONMENT], env=inherited)
    )

    def kept(node):
        return {name for name, text in nodes[node].items() if text == "inherited"}

    assert kept("server 0") == {"KVSTORE_TIMEOUT"}
    assert kept("worker 0") == kept("scheduler") == {"KVSTORE_TIMEOUT", "PORT"}


@pytest.mark.parametrize(
    ("flags", "variable", "policy"),
    [([], "", "fail"), ([], " Wait ", "wait"), (["--on-worker-death=shrink"], "junk", "shrink")],
)
def test_every_node_gets_the_policy(launcher, flags, variable, policy):
    arguments = [*flags, "-n", "1", "--same-command", "printenv", "KVSTORE_ON_WORKER_DEATH"]
    result = launcher.run(arguments, env={"KVSTORE_ON_WORKER_DEATH": variable})
    assert [line.split()[-1] for line in result.stdout.splitlines()] == [policy] * 3


def test_an_unknown_policy_is_refused(launcher):
    result = launcher.run(every_role("echo ran"), env={"KVSTORE_ON_WORKER_DEATH": "retry"})
    assert (result.returncode, result.stdout) == (2, "")
    assert "is 'retry'. Set it to fail, wait or shrink" in result.stderr


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_arguments_arrive_as_typed(launcher, separator):
    arguments = ["two words", "$HOME", "'\"", "*", "", "-n", "--", "--help", "--plugin=x", "é"]
    command = ["printf", r"<%s>\n", *arguments]

    result = launcher.run(["-n", "1", "--same-command", *separator, *command])

    assert [line for line in result.stdout.splitlines() if line.startswith("[worker 0]")] == [
        f"[worker 0] <{argument}>" for argument in arguments
    ]


def test_nodes_get_no_input_and_no_blocked_signals(launcher):
    command = ["grep", "-h", "SigBlk", "-", "/proc/self/status"]
    # Reading the launcher's input would block.
    process = launcher.start(["-n", "1", "--same-command", *command], stdin=subprocess.PIPE)
    assert process.wait(30) == 0
    assert b"[worker 0] SigBlk:\t0000000000000000\n" in process.stdout.read()


def test_the_schedulers_port_is_reserved_yet_can_be_listened_on(launcher):
    launcher.start(every_role("echo $DMLC_PS_ROOT_PORT > $NODE.port; ready; sleep 60"))
    launcher.await_ready(3)
    address = ("127.0.0.1", int((launcher.folder / "scheduler.port").read_text()))

    with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
        stranger.bind(address)
    with socket.create_server(address), socket.create_connection(address, timeout=30):
        pass


def test_kvstored_beside_kvlaunch_wins_and_gets_the_plugins(launcher):
    folder = launcher.folder
    write_program(folder / "bin" / "kvstored", '#!/bin/sh\necho beside "$@"\n')
    write_program(folder / "elsewhere" / "kvstored", "#!/bin/sh\necho elsewhere\n")
    (folder / "a.so").touch()
    (folder / "b.so").touch()
    arguments = ["-n", "1", "--plugin", "a.so", "--plugin=b.so", "/bin/echo", "training"]

    result = run_lone_copy(launcher, arguments, path=folder / "elsewhere")

    assert sorted(result.stdout.splitlines()) == [
        f"[scheduler] beside --plugin={folder}/a.so,{folder}/b.so",
        f"[server 0] beside --plugin={folder}/a.so,{folder}/b.so",
        "[worker 0] training",
    ]


def test_kvstored_is_otherwise_found_on_path(launcher):
    write_program(launcher.folder / "elsewhere" / "kvstored", "#!/bin/sh\necho elsewhere $#\n")
    result = run_lone_copy(launcher, ["-n", "1", "/bin/true"], path=launcher.folder / "elsewhere")
    assert "[server 0] elsewhere 0" in result.stdout


def test_a_missing_kvstored_is_explained(launcher):
    result = run_lone_copy(launcher, ["-n", "1", "/bin/true"], path=os.devnull)
    assert result.returncode == 127
    assert f"neither in {launcher.folder}/bin nor on PATH" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["true"], 2, "required: -n/--num-workers"),
        (["-n", "0", "true"], 2, "1 or more"),
        (["-n", "two", "true"], 2, "'two' is no count"),
        (["-n", "1", "-s", "-1", "true"], 2, "'-1' is no count"),
        (["-n", "1", "--same", "true"], 2, "unrecognized arguments: --same"),
        (["-n", "1", "--max-restarts", "-1", "true"], 2, "0 or more"),
        (["-n", "1", "--on-worker-death", "retry", "true"], 2, "invalid choice"),
        (["-n", "1", "--"], 2, "no command"),
        (["-n", "1", "--plugin", "absent.so", "true"], 2, "'absent.so' is not a file"),
        (["-n", "1", "--plugin", "a,b.so", "true"], 2, "has a comma"),
        (["-n", "1", "--plugin", "plain", "--same-command", "true"], 2, "LoadPlugin"),
        (["-n", "1", "no-such-program"], 127, "'no-such-program' is not on PATH"),
        (["-n", "1", "plain"], 127, "write ./plain"),
        (["-n", "1", "echo hello"], 127, "leave out the quotes"),
        (["-n", "1", "./absent"], 127, "does not exist"),
        (["-n", "1", "./"], 126, "is a folder"),
        (["-n", "1", "./plain"], 126, "chmod +x ./plain"),
        (["-n", "1", "--same-command", "./no-shebang"], 126, "Start a script with a #! line"),
        (["-n", "1", "--same-command", "./bad-shebang"], 126, "interpreter on its #! line"),
    ],
)
def test_mistakes_get_cause_and_remedy(launcher, arguments, status, message):
    (launcher.folder / "plain").touch()
    (launcher.folder / "a,b.so").touch()
    write_program(launcher.folder / "no-shebang", "echo hello\n")
    write_program(launcher.folder / "bad-shebang", "#!/no/such/interpreter\n")

    result = launcher.run(arguments)

    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_running_out_of_files_stops_the_nodes_already_started(launcher):
    wrapper = ["sh", "-c", 'ulimit -n 24; exec "$@"', "sh", sys.executable]
    result = launcher.run(["-n", "20", "--same-command", "sleep", "60"], wrapper=wrapper)
    assert result.returncode == 126, result.stderr
    assert "ulimit -n" in result.stderr
    assert launcher.living() == []
