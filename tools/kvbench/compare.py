#!/usr/bin/env python3
"""Runs kvbench and kvbench_mpi in turns, and prints their times as a Markdown table.

A machine's speed drifts, so each ratio is taken between two runs that follow each other.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

RANKS = 2
SERVERS = 2
WORKLOADS = ("scalar", "large", "resnet50", "small-keys")


@dataclass(frozen=True)
class Transport:
    title: str
    kvstore_shm: str
    mpi_options: str


TRANSPORTS = {
    "shm": Transport("shared memory", "1", "--mca btl vader,self"),
    "tcp": Transport("TCP", "0", "--mca btl tcp,self --mca btl_tcp_if_include lo"),
}


@dataclass
class Comparison:
    """Each run's median time for a step, in milliseconds."""

    workload: str
    transport: Transport
    ours: list[float] = field(default_factory=list)
    two_copies: list[float] = field(default_factory=list)
    mpi: list[float] = field(default_factory=list)

    def row(self) -> str:
        columns = [self.ours, self.mpi, ratios(self.ours, self.mpi)]
        columns.append(ratios(self.two_copies, self.ours))
        cells = [self.workload, self.transport.title, *map(summary, columns)]
        return f"| {' | '.join(cells)} |"


def ratios(times: list[float], others: list[float]) -> list[float]:
    return [time / other for time, other in zip(times, others, strict=True)]


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def summary(values: list[float]) -> str:
    return f"{figure(statistics.median(values))} ({figure(min(values))} to {figure(max(values))})"


def measure(command: list[str], environment: dict[str, str]) -> float:
    result = subprocess.run(
        command,
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    reports = [line for line in result.stdout.splitlines() if '"median_ms"' in line]
    if result.returncode != 0 or len(reports) != 1:
        sys.exit(
            f"{result.stdout}{result.stderr}"
            f"compare.py: this gave no result (status {result.returncode}); its output is above: "
            f"{shlex.join(command)}"
        )
    # kvlaunch puts the worker's name in front.
    return float(json.loads(reports[0][reports[0].index("{") :])["median_ms"])


def measure_ours(folder: Path, transport: Transport, flags: list[str], copies: int = 1) -> float:
    launcher = [str(folder / "kvlaunch"), "-n", str(RANKS), "-s", str(SERVERS)]
    return measure(
        [*launcher, str(folder / "kvbench"), *flags],
        {"KVSTORE_SHM": transport.kvstore_shm, "KVSTORE_REPLICAS": str(copies)},
    )


def measure_mpi(folder: Path, transport: Transport, flags: list[str]) -> float:
    # Without ob1, Open MPI may choose a layer that ignores the btl setting.
    launcher = f"mpirun -n {RANKS} --oversubscribe --mca pml ob1 {transport.mpi_options}".split()
    return measure(
        [*launcher, str(folder / "kvbench_mpi"), *flags],
        {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"},
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder of the programs: build/release/bin")
    parser.add_argument("--runs", type=int, default=5, help="runs of each program (5)")
    parser.add_argument("--steps", type=int, default=0, help="steps a run (the workload's own)")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="repeatable (all)")
    parser.add_argument("--transport", action="append", choices=TRANSPORTS, help="repeatable (all)")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")
    if shutil.which("mpirun") is None:
        parser.error("mpirun is missing. Install Open MPI, or run scripts/bench.")
    for program in ("kvlaunch", "kvstored", "kvbench", "kvbench_mpi"):
        if not (arguments.bin / program).is_file():
            parser.error(f"{arguments.bin / program} is missing. Build it, or run scripts/bench.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    folder = arguments.bin.resolve()
    comparisons = [
        Comparison(workload, TRANSPORTS[transport])
        for transport in arguments.transport or TRANSPORTS
        for workload in arguments.workload or WORKLOADS
    ]
    for run in range(arguments.runs):
        print(f"run {run + 1} of {arguments.runs}", file=sys.stderr)
        for each in comparisons:
            flags = ["--json", f"--workload={each.workload}", f"--steps={arguments.steps}"]
            sides: list[tuple[list[float], Callable[[Path, Transport, list[str]], float]]] = [
                (each.two_copies, partial(measure_ours, copies=2)),
                (each.ours, measure_ours),
                (each.mpi, measure_mpi),
            ]
            for times, measure_side in sides if run % 2 == 0 else reversed(sides):
                times.append(measure_side(folder, each.transport, flags))

    print(
        f"{RANKS} workers and {SERVERS} servers against {RANKS} ranks. "
        f"Median (lowest to highest) of {arguments.runs} runs.\n"
    )
    print("| Workload | Transport | One copy, ms | Open MPI, ms | Ratio | Two copies over one |")
    print("|---|---|--:|--:|--:|--:|")
    for each in comparisons:
        print(each.row())


if __name__ == "__main__":
    main()
