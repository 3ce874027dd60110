"""Four workers on a host with 16 cores: one server against four, and four against Open MPI."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from harness import hardware, systems
from harness.figures import Runs
from harness.jobs import Job
from harness.report import Cell, Table, judged, not_run
from harness.settings import SHM, TCP, Settings, Transport

FEWEST_CORES = 16
WORKERS = 4
STEPS = 15
TITLE = f"A resnet50 step with {WORKERS} workers, or {WORKERS} ranks."

ONE_SERVER = "1 server, one copy"
ONE_COPY = "4 servers, one copy"
TWO_COPIES = "4 servers, two copies"
STORE_ARRAYS = "4 servers, two copies, store's arrays"
MPI = "Open MPI"

# The most that one system's time may be, over another's.
TARGETS = {
    (TCP, ONE_SERVER, ONE_COPY): 1.25,
    (SHM, TWO_COPIES, MPI): 0.45,
    (SHM, STORE_ARRAYS, MPI): 0.25,
    (TCP, TWO_COPIES, MPI): 0.5,
}


def _contenders(settings: Settings, transport: Transport) -> dict[str, Callable[[], Job]]:
    flags = ["--workload=resnet50", f"--steps={settings.steps or STEPS}"]
    ours = partial(systems.run_kvbench, settings, transport, workers=WORKERS)
    everyone: dict[str, Callable[[], Job]] = {
        ONE_SERVER: partial(ours, flags, servers=1),
        ONE_COPY: partial(ours, flags, servers=4),
        TWO_COPIES: partial(ours, flags, servers=4, copies=2),
        MPI: partial(systems.run_mpi, settings, transport, flags, ring=False, ranks=WORKERS),
        STORE_ARRAYS: partial(ours, [*flags, "--store_arrays"], servers=4, copies=2),
    }
    wanted = {name for over, *pair in TARGETS if over == transport for name in pair}
    return {name: run for name, run in everyone.items() if name in wanted}


def targets_table(times: Mapping[Transport, Mapping[str, Runs]], no_mpi: str | None) -> Table:
    rows = []
    for (transport, name, other), limit in TARGETS.items():
        if not (each := times.get(transport)):
            continue
        row: dict[str, Cell] = {"Transport": transport.title, "Ours": name, "ms": each[name]}
        if other in each:
            row |= {"Over": other, "Its ms": each[other]}
            row |= judged(each[name].over(each[other]), limit)
        else:
            row |= {"Over": other, "Its ms": "not run", "Target": "not judged"}
        rows.append(row)
    return Table(f"{TITLE} {no_mpi}." if no_mpi else TITLE, rows)


def measure(settings: Settings) -> Iterator[Table]:
    if hardware.cores() < FEWEST_CORES:
        yield not_run(TITLE, f"It needs {FEWEST_CORES} cores, and has {hardware.cores()}.")
        return
    no_mpi = systems.why_no_mpi(settings)
    times = {}
    for transport in settings.transports:
        contenders = _contenders(settings, transport)
        if no_mpi:
            del contenders[MPI]
        times[transport] = systems.step_times(f"cores, {transport.title}", settings, contenders)
    yield targets_table(times, no_mpi)
