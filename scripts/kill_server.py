"""For scripts/demo: runs `kvlaunch ... mlp ...`, and kills one of its servers mid-training."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

_EPOCH = re.compile(rb"\[worker 0\] epoch (\d+)/(\d+):")
_TRAINING = b"[worker 0] training "


def main(command: list[str]) -> int:
    job = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert job.stdout
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: job.send_signal(received))

    killed = False
    # If our reader goes away, closing the pipe tells kvlaunch.
    with job.stdout, contextlib.suppress(BrokenPipeError):
        for line in job.stdout:
            with open(sys.stdout.fileno(), "wb", closefd=False) as out:
                out.write(line)
            if not killed and _is_mid_training(line, command):
                killed = _kill_a_server(job.pid)
    code = job.wait()
    status = code if code >= 0 else 128 - code
    if not killed:
        _say("no server was killed: the job ended first. If it went well, raise --epochs.")
    return status if killed else status or 1


def _is_mid_training(line: bytes, command: list[str]) -> bool:
    # An epoch's line comes at its end, so the last one is too late.
    if match := _EPOCH.match(line):
        epoch, epochs = map(int, match.groups())
        return (3 if epochs > 3 else 1) <= epoch < epochs
    epochs_flags = re.findall(r" --?epochs[ =](\d+)", " ".join(command))
    return line.startswith(_TRAINING) and epochs_flags[-1:] == ["1"]


def _kill_a_server(launcher: int) -> bool:
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            # The nodes are children of kvlaunch's second process.
            if _parent(_parent(pid)) != launcher:
                continue
            if b"KVLAUNCH_NODE=server 0" in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                os.kill(pid, signal.SIGKILL)
                _say(f"killed server 0 (pid {pid}) with SIGKILL, in the middle of training")
                return True
    return False


def _parent(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _say(message: str) -> None:
    sys.stderr.write(f"scripts/demo: {message}\n")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
