"""A step of synchronous SGD, beside the peers, and held to the project's targets."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from harness import systems
from harness.figures import Runs, Verdict
from harness.jobs import Job
from harness.report import Cell, Table
from harness.settings import SERVERS, SHM, TCP, WORKERS, Settings, Transport

ONE_COPY = "One copy"
TWO_COPIES = "Two copies"
STORE_ARRAYS = "One copy, store's arrays"
AS_A_LIST = "One copy, as a list"
MPI = "Open MPI"
GLOO = "Gloo"
# Shown, but no target is judged against them.
UNTUNED_MPI = "Open MPI, untuned"
POLLING_GLOO = "Gloo, polling"
PS_LITE = "ps-lite"
CHARTED = {f"Over {peer}": peer for peer in (MPI, GLOO, PS_LITE)}

# The most that our time may be, over that peer's.
TARGETS = {
    ("resnet50", SHM, TWO_COPIES): (MPI, 0.75),
    ("resnet50", SHM, STORE_ARRAYS): (MPI, 0.55),
    ("resnet50", TCP, TWO_COPIES): (MPI, 1.3),
    ("large", SHM, ONE_COPY): (MPI, 0.6),
    ("large", TCP, ONE_COPY): (MPI, 0.9),
    ("small-keys", SHM, ONE_COPY): (MPI, 2.0),
    ("small-keys", SHM, AS_A_LIST): (MPI, 1.0),
    ("small-keys", TCP, ONE_COPY): (MPI, 0.25),
    ("scalar", SHM, ONE_COPY): (GLOO, 0.4),
    ("scalar", TCP, ONE_COPY): (GLOO, 1.0),
}

# The most that two copies may cost over one, by the number of workers.
COPY_TARGETS = {WORKERS: 1.6, 4: 1.45}

# Few, so that the runs in a ratio stay close in time.
STEPS = {"resnet50": 5, "large": 5, "small-keys": 50, "scalar": 2000}
SLOW_PEERS_STEPS = {"resnet50": 3, "large": 3, "small-keys": 5, "scalar": 1000}

# For each workload and transport, the times of each system with so many workers.
Times = Mapping[tuple[str, Transport], Mapping[tuple[str, int], Runs]]


def _contenders(
    settings: Settings, workload: str, transport: Transport
) -> dict[tuple[str, int], Callable[[], Job]]:
    flags = [f"--workload={workload}", f"--steps={settings.steps or STEPS[workload]}"]
    fewer = [flags[0], f"--steps={settings.steps or SLOW_PEERS_STEPS[workload]}"]
    ours = partial(systems.run_kvbench, settings, transport)
    peers: dict[str, Callable[[], Job]] = {}
    if "mpi" in settings.peers:
        mpi = partial(systems.run_mpi, settings, transport, flags)
        peers[MPI] = partial(mpi, ring=workload == "large")
        if workload == "large":
            peers[UNTUNED_MPI] = partial(mpi, ring=False)
    if "gloo" in settings.peers and (transport == TCP or workload == "scalar"):
        peers[GLOO] = partial(systems.run_gloo, settings, fewer)
        if workload == "scalar":
            peers[POLLING_GLOO] = partial(systems.run_gloo, settings, [*flags, "--poll"])
    if "mxnet" in settings.peers:
        peers[PS_LITE] = partial(systems.run_mxnet, settings, transport, fewer)

    contenders: dict[tuple[str, int], Callable[[], Job]] = {}
    for workers in sorted(COPY_TARGETS, reverse=True):
        contenders[TWO_COPIES, workers] = partial(ours, flags, copies=2, workers=workers)
        contenders[ONE_COPY, workers] = partial(ours, flags, workers=workers)
    for variant, flag in ((STORE_ARRAYS, "--store_arrays"), (AS_A_LIST, "--list")):
        if (workload, transport, variant) in TARGETS:
            contenders[variant, WORKERS] = partial(ours, [*flags, flag])
    return contenders | {(name, WORKERS): run for name, run in peers.items()}


def times_table(times: Times) -> Table:
    rows: list[dict[str, Cell]] = [
        {"Workload": workload, "Transport": transport.title}
        | {name: runs for (name, workers), runs in each.items() if workers == WORKERS}
        for (workload, transport), each in times.items()
    ]
    return Table(
        f"Milliseconds a step, with {WORKERS} workers and {SERVERS} servers, or {WORKERS} ranks. "
        "In place of shared memory, Gloo has TCP and ps-lite has Unix sockets.",
        rows,
    )


def defaults_table(times: Times) -> Table:
    rows = []
    for (workload, transport), each in times.items():
        ours = each[TWO_COPIES, WORKERS]
        row: dict[str, Cell] = {"Workload": workload, "Transport": transport.title}
        for column, peer in CHARTED.items():
            if theirs := each.get((peer, WORKERS)):
                row[column] = ours.over(theirs)
        rows.append(row)
    title = "Our time for a step over each peer's, with default settings and so two copies."
    return Table(title, rows, charted=tuple(CHARTED))


def targets_table(times: Times) -> Table:
    rows = []
    for (workload, transport, variant), (peer, limit) in TARGETS.items():
        each = times.get((workload, transport), {})
        if not (ours := each.get((variant, WORKERS))):
            continue
        row: dict[str, Cell] = {"Workload": workload, "Transport": transport.title}
        row |= {"Ours": variant, "Peer": peer}
        if theirs := each.get((peer, WORKERS)):
            ratio = ours.over(theirs)
            row |= {"Over the peer": ratio, "Target": Verdict.at_most(limit, ratio)}
        else:
            row |= {"Over the peer": "not run", "Target": "not judged"}
        for other in (PS_LITE, UNTUNED_MPI, POLLING_GLOO):
            if theirs := each.get((other, WORKERS)):
                row[f"Over {other}"] = ours.over(theirs)
        rows.append(row)
    return Table("Our time over the peer's. But for a list, each key has its own call.", rows)


def copies_table(times: Times) -> Table:
    rows = []
    for (workload, transport), each in times.items():
        row: dict[str, Cell] = {"Workload": workload, "Transport": transport.title}
        for workers, limit in COPY_TARGETS.items():
            ratio = each[TWO_COPIES, workers].over(each[ONE_COPY, workers])
            row[f"{workers} workers"] = ratio
            row[f"Target at {workers}"] = Verdict.at_most(limit, ratio)
        rows.append(row)
    return Table("A step with two copies over a step with one.", rows)


def measure(settings: Settings) -> Iterator[Table]:
    times = {}
    for workload in settings.workloads:
        for transport in settings.transports:
            contenders = _contenders(settings, workload, transport)
            times[workload, transport] = systems.step_times(
                f"{workload}, {transport.title}", settings, contenders
            )
    yield times_table(times)
    yield defaults_table(times)
    yield targets_table(times)
    yield copies_table(times)
