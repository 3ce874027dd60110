"""The agents, started on this machine by a template."""

import os
import re
import signal
import socket

from launching import THROUGH_AGENTS, by_life, every_role, remarks, wait_until


def test_a_killed_server_is_restarted_in_place_with_its_rank(launcher):
    cases = "server0.1) kill -9 $$;; server0.2) touch end;;"
    result = launcher.run(by_life(cases, *THROUGH_AGENTS))
    assert result.returncode == 0, result.stderr
    assert remarks(result) == ["server 0 was killed by signal 9 (Killed). Restarting it."]
    assert not launcher.living()
    assert not list(launcher.folder.glob(".kvstore-*"))


def test_a_server_whose_agent_is_stopped_gets_another(launcher):
    cases = "server0.1) kill $PPID; sleep 1000;; server0.2) touch end;;"
    result = launcher.run(by_life(cases, *THROUGH_AGENTS))
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(
        r"server 0 was lost: its agent on \S+ has gone. Restarting it.", *remarks(result)
    )


def test_output_keeps_its_stream_and_its_bytes(launcher):
    script = r"[ $NODE != worker0 ] || { printf 'a\377\n'; printf 'b' >&2; exit 7; }"
    result = launcher.run([*THROUGH_AGENTS, *every_role(script)], text=False)
    assert (result.returncode, result.stdout) == (7, b"[worker 0] a\xff\n")
    assert result.stderr.startswith(b"[worker 0] b\nkvlaunch: worker 0 exited with status 7.")


def test_no_node_starts_until_all_have_a_place(launcher):
    template = "sh -c '[ {role} = worker ] || exec sh \"$0\"' {script}"
    flags = [*THROUGH_AGENTS, "--template", template, "--start-timeout", "2"]
    result = launcher.run([*flags, "--cancel-template", "touch {name}", *every_role("ready")])
    assert result.returncode == 69
    assert "worker 0 did not start in 2 s." in result.stderr
    assert [path.name[:8] for path in launcher.folder.iterdir()] == ["kvstore-"]
    assert not launcher.living()


def test_a_caller_without_the_secret_takes_no_nodes_place(launcher):
    job = launcher.start([*THROUGH_AGENTS, *every_role("ready; await_file end")], text=True)
    launcher.await_ready(3)
    (script,) = launcher.folder.glob(".kvstore-*/worker-0.sh")
    assert script.parent.stat().st_mode & 0o077 == 0
    agent = re.search(r"--agent \S+ (\d+) worker 0", script.read_text())
    with socket.create_connection(("127.0.0.1", int(agent[1]))) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
        result = launcher.run([*agent[0].split(), "touch", "ran"], env={"KVSTORE_SECRET": "other"})
    assert result.returncode == 69
    assert "it does not share our secret" in result.stderr
    (launcher.folder / "end").touch()
    assert (job.communicate(timeout=30)[1], job.returncode) == ("", 0)


def test_agents_end_with_both_halves_of_the_launcher(launcher):
    flags = [*THROUGH_AGENTS, "--template", "setsid --fork sh {script}"]
    job = launcher.start([*flags, *every_role("ready; exec sleep 1000")])
    launcher.await_ready(3)
    job.send_signal(signal.SIGSTOP)
    os.kill(launcher.supervisor_of("scheduler"), signal.SIGKILL)
    job.kill()
    job.wait()
    wait_until(lambda: not launcher.living(), 10)
