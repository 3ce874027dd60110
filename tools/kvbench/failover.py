#!/usr/bin/env python3
"""Kills and freezes a server during training, and prints what that costs as Markdown tables."""

import argparse
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from compare import RANKS, SERVERS, TRANSPORTS, Transport, summary

# Seconds. Only a broken job takes so long.
DEADLINE = 600
STEP = r"\[worker \d+\] step (\d+) longest ([\d.]+)"
FIRST_WORKER_STEP = r"\[worker 0\] step (\d+) "


@dataclass(frozen=True)
class Line:
    """A line of a job's output, and when it came."""

    time: float
    match: re.Match[str]


class Job:
    def __init__(self, process: subprocess.Popen[str], stop_file: Path) -> None:
        self.launched = time.monotonic()
        self._process = process
        self._stop_file = stop_file
        self._output: list[tuple[float, str]] = []
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for text in self._process.stdout or ():
            self._output.append((time.monotonic(), text))

    def _fail(self, why: str) -> None:
        log = "".join(text for _, text in self._output if not re.match(STEP, text))
        sys.exit(f"{log}failover.py: {why}; the job's output is above")

    def lines(self, pattern: str, since: float = 0) -> list[Line]:
        recent = (each for each in self._output[:] if each[0] >= since)
        return [Line(when, match) for when, text in recent if (match := re.search(pattern, text))]

    def await_line(self, pattern: str, since: float = 0) -> Line:
        deadline = time.monotonic() + DEADLINE
        while not (found := self.lines(pattern, since)):
            if not self._listener.is_alive() or time.monotonic() > deadline:
                self._fail(f"no line matched {pattern!r}")
            time.sleep(0.1)
        return found[0]

    def hit_server(self, sent: signal.Signals) -> float:
        """Returns when it did."""
        self.await_line(STEP)
        time.sleep(random.uniform(0.5, 1))
        pid = int(self.await_line(r"\[server 0\] pid (\d+)").match[1])
        when = time.monotonic()
        os.kill(pid, sent)
        if sent == signal.SIGSTOP:
            self.await_line(FIRST_WORKER_STEP, self.await_line("promoted the backups").time)
            os.kill(pid, signal.SIGCONT)
        return when

    def finish(self) -> None:
        self._stop_file.touch()
        if status := self._process.wait(DEADLINE):
            self._fail(f"the job ended with status {status}")
        self._listener.join(DEADLINE)


@contextlib.contextmanager
def launch(folder: Path, transport: Transport, *flags: str) -> Iterator[Job]:
    launcher = [str(folder / "kvlaunch"), "-n", str(RANKS), "-s", str(SERVERS), "--same-command"]
    with tempfile.TemporaryDirectory() as scratch:
        stop_file = Path(scratch) / "stop"
        with subprocess.Popen(
            [*launcher, str(folder / "kvbench_failover"), f"--stop={stop_file}", *flags],
            env=os.environ | {"KVSTORE_SHM": transport.kvstore_shm},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                job = Job(process, stop_file)
                yield job
                job.finish()
            finally:
                process.terminate()


def await_repair(job: Job, since: float) -> float:
    """Returns the longest step of any worker, in milliseconds, up to the repair's end."""
    repaired = job.await_line(f"the shards are balanced over {SERVERS}", since).time
    job.await_line(STEP, repaired + 0.1)
    return 1000 * max(float(line.match[2]) for line in job.lines(STEP, since))


def measure_pauses(folder: Path, transport: Transport) -> dict[str, float]:
    pauses = {}
    for title, sent in (("Killed", signal.SIGKILL), ("Frozen", signal.SIGSTOP)):
        with launch(folder, transport) as job:
            pauses[f"{title} server"] = await_repair(job, job.hit_server(sent))
    return pauses


def measure_repair(folder: Path, transport: Transport, megabytes: int) -> dict[str, float]:
    size = f"--megabytes={megabytes}"
    with tempfile.TemporaryDirectory() as checkpoint:
        with launch(folder, transport, size, f"--save={checkpoint}") as job:
            killed = job.hit_server(signal.SIGKILL)
            pause = await_repair(job, killed)
        with launch(folder, transport, size, f"--load={checkpoint}") as restarted:
            restart = restarted.await_line(STEP).time - restarted.launched

    detected = job.await_line(r"Detected in (\d+) ms")
    promoted = job.await_line(r"promoted the backups .* in (\d+) ms")
    rebuilt = job.await_line(r"rebuilt in (\d+) ms")
    # A report that comes after the detection cannot be of steps from before the kill.
    steps = job.lines(FIRST_WORKER_STEP, detected.time)
    meanwhile = [int(line.match[1]) for line in steps if line.time < rebuilt.time] or [0]
    return {
        "Detection, ms": float(detected.match[1]),
        "Promotion, ms": float(promoted.match[1]),
        "Rebuild on the replacement, ms": float(rebuilt.match[1]),
        "From the kill until training resumes, ms": 1000 * (steps[0].time - killed),
        "From the kill until there are two copies, ms": 1000 * (rebuilt.time - killed),
        "Steps taken during the rebuild": meanwhile[-1] - meanwhile[0],
        "Longest pause, ms": pause,
        "Restart from a checkpoint in the page cache, to the first step, ms": 1000 * restart,
    }


def print_table(title: str, columns: dict[Transport, list[dict[str, float]]]) -> None:
    print(f"\n| {title} | {' | '.join(transport.title for transport in columns)} |")
    print("|---|" + "--:|" * len(columns))
    for row in next(iter(columns.values()))[0]:
        cells = (summary([run[row] for run in runs]) for runs in columns.values())
        print(f"| {row} | {' | '.join(cells)} |")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder of the programs: build/release/bin")
    parser.add_argument("--runs", type=int, default=3, help="runs of each measurement (3)")
    parser.add_argument(
        "--megabytes",
        type=int,
        default=2000,
        help="what each server holds (2000); takes twice that in memory, and once in $TMPDIR",
    )
    parser.add_argument("--transport", action="append", choices=TRANSPORTS, help="repeatable (all)")
    arguments = parser.parse_args()
    if arguments.runs < 1 or arguments.megabytes < 1:
        parser.error("--runs and --megabytes must be 1 or more")
    for program in ("kvlaunch", "kvbench_failover"):
        if not (arguments.bin / program).is_file():
            parser.error(f"{arguments.bin / program} is missing. Run scripts/bench --failover.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    folder = arguments.bin.resolve()
    transports = [TRANSPORTS[name] for name in arguments.transport or TRANSPORTS]
    pauses: dict[Transport, list[dict[str, float]]] = {each: [] for each in transports}
    repairs: dict[Transport, list[dict[str, float]]] = {each: [] for each in transports}
    for run in range(arguments.runs):
        print(f"run {run + 1} of {arguments.runs}", file=sys.stderr)
        for transport in pauses:
            pauses[transport].append(measure_pauses(folder, transport))
            repairs[transport].append(measure_repair(folder, transport, arguments.megabytes))

    print(
        f"{RANKS} workers and {SERVERS} servers, with synchronous steps of 1 MiB. "
        f"Median (lowest to highest) of {arguments.runs} runs."
    )
    print_table("A worker's longest pause, ms", pauses)
    print_table(f"A server that holds {arguments.megabytes} MB is killed", repairs)


if __name__ == "__main__":
    main()
