"""Each feature through each interface that has it, beside a peer or a floor."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from harness import jobs, systems
from harness.environments import PEERS_FOLDER, python_with
from harness.report import Cell, Table
from harness.settings import SERVERS, SHM, WORKERS, Settings

# The names are those of interfaces/features.py.
SIZES = {
    "small": "1 of 64 B",
    "list": "1,000 of 1 KiB",
    "large": "1 of 64 MiB",
    "many": "100,000 of 256 B",
}


@dataclass(frozen=True)
class Interface:
    title: str
    # The module of interfaces/, and the class in it, that makes its calls.
    driver: str
    start: Literal["kvlaunch", "every role", "ps-lite", "mpirun", "ranks", "alone"] = "kvlaunch"
    # Its time is shown over the time of each of these.
    over: tuple[str, ...] = ()
    # It runs only if --peer has this.
    peer: str | None = None
    # Nobody gives a model 100,000 parameters.
    many_keys: bool = False


INTERFACES = {
    "floor": Interface("Floor", "floor:Floor", "alone", many_keys=True),
    "mpi": Interface("Open MPI", "native:Native", "mpirun", peer="mpi"),
    "cpp": Interface("C++", "native:Cpp", over=("floor", "mpi", "gloo"), many_keys=True),
    "c": Interface("C", "native:Native", over=("cpp",), many_keys=True),
    "ps": Interface("ps/ps.h", "native:Native", "every role", over=("cpp",)),
    "numpy": Interface("NumPy", "with_numpy:NumPy", over=("cpp",), many_keys=True),
    "torch": Interface("Tensors", "with_torch:Tensors", over=("cpp",), many_keys=True),
    "optimizer": Interface("kvstore.torch", "with_torch:Optimizer", over=("cpp",)),
    "gloo": Interface("Gloo", "with_torch:Gloo", "ranks", peer="gloo"),
    "plugin": Interface("Plug-in", "with_mxnet:PlugIn", over=("cpp", "mxnet"), peer="mxnet"),
    "mxnet": Interface("MXNet", "with_mxnet:DistSync", "ps-lite", peer="mxnet"),
}

# For each feature and size, the milliseconds through each interface.
Times = Mapping[tuple[str, str], Mapping[str, float]]


def _run(settings: Settings, interface: Interface, program: list[str], folder: str) -> jobs.Job:
    match interface.start:
        case "kvlaunch":
            return systems.run_launched(settings, [f"--job-file={folder}/job", *program], {})
        case "every role":
            return systems.run_launched(settings, ["--same-command", *program], {})
        case "ps-lite":
            return systems.run_ps_lite(settings, SHM, program)
        case "mpirun":
            return jobs.run(systems.mpirun(SHM, program, ring=False))
        case "ranks":
            return systems.run_ranks(program, {"GLOO_SOCKET_IFNAME": "lo"})
        case "alone":
            return jobs.run(jobs.Command(program))


def time_features(
    settings: Settings, name: str, size: str, flags: Sequence[str]
) -> dict[str, float]:
    """Each feature's median milliseconds, on the slowest rank."""
    interface = INTERFACES[name]
    # PyTorch's environment has NumPy too.
    python = python_with(settings, "mxnet" if interface.peer == "mxnet" else "torch")
    path = os.pathsep.join(map(str, (PEERS_FOLDER.parent, PEERS_FOLDER, settings.build / "python")))
    with tempfile.TemporaryDirectory() as folder:
        # OpenMP's threads would only take the cores from the other nodes.
        program = ["env", f"PYTHONPATH={path}", "OMP_NUM_THREADS=1"]
        program += [python, "-m", "interfaces.driver"]
        program += [name, size, f"--build={settings.build}", f"--folder={folder}", *flags]
        reports = _run(settings, interface, program, folder).reports()
    return {feature: max(report[feature] for report in reports) for feature in reports[0]}


def times_table(times: Times) -> Table:
    rows = []
    for (feature, size), each in times.items():
        row: dict[str, Cell] = {"Feature": feature, "Keys": SIZES[size]}
        row |= {interface.title: "" for interface in INTERFACES.values()}
        rows.append(row | {INTERFACES[name].title: time for name, time in each.items()})
    return Table(
        f"Milliseconds a call, with {WORKERS} workers, {SERVERS} servers and default settings, or "
        f"{WORKERS} ranks. The floor is one process with no library.",
        rows,
    )


def ratios_table(times: Times) -> Table:
    rows = []
    for (feature, size), each in times.items():
        row: dict[str, Cell] = {"Feature": feature, "Keys": SIZES[size]}
        for name, interface in INTERFACES.items():
            for other in interface.over:
                both = name in each and other in each
                heading = f"{interface.title} over {INTERFACES[other].title}"
                row[heading] = each[name] / each[other] if both else ""
        # No peer has our codecs.
        plain = times.get((feature.partition(" with ")[0], size), each)
        if plain is not each and "cpp" in each:
            row["C++ over no codec"] = each["cpp"] / plain["cpp"]
        rows.append(row)
    return Table("The same as ratios.", rows)


def measure(settings: Settings) -> Iterator[Table]:
    """It makes one run, since each figure is a median already and a run takes minutes."""
    flags = [f"--repeats={settings.steps}"] if settings.steps else []
    by_feature: dict[str, dict[str, dict[str, float]]] = {}
    for size in SIZES:
        print(f"interfaces: {SIZES[size]}", file=sys.stderr)
        for name in settings.interfaces or INTERFACES:
            interface = INTERFACES[name]
            if interface.peer in (None, *settings.peers) and (
                interface.many_keys or size != "many"
            ):
                for feature, time in time_features(settings, name, size, flags).items():
                    by_feature.setdefault(feature, {}).setdefault(size, {})[name] = time
    times = {(x, size): each for x in sorted(by_feature) for size, each in by_feature[x].items()}
    yield times_table(times)
    yield ratios_table(times)
