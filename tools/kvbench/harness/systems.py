"""How to start kvstore and each peer, with its best ordinary settings."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence

from harness import jobs
from harness.environments import PEERS_FOLDER, python_with
from harness.figures import Name, Runs, take_turns
from harness.jobs import Command, Job
from harness.settings import SERVERS, WORKERS, Settings, Transport

# A job that outlived a node would give figures for fewer nodes.
_ANY_DEATH_FAILS = ("--max-restarts=0", "--on-worker-death=fail")

# Faster than Open MPI's own choice for one large tensor, and no faster for the other workloads.
_SEGMENTED_RING = {
    "coll_tuned_use_dynamic_rules": "1",
    "coll_tuned_allreduce_algorithm": "5",
    "coll_tuned_allreduce_algorithm_segmentsize": str(256 << 10),
}


def launcher(
    settings: Settings, *options: str, workers: int = WORKERS, servers: int = SERVERS
) -> list[str]:
    return [settings.built("bin/kvlaunch"), "-n", str(workers), "-s", str(servers), *options]


def kvstore_variables(transport: Transport, copies: int) -> dict[str, str]:
    return {"KVSTORE_SHM": str(int(transport.shared_memory)), "KVSTORE_REPLICAS": str(copies)}


def run_launched(
    settings: Settings,
    program: Sequence[str],
    variables: Mapping[str, str],
    workers: int = WORKERS,
    servers: int = SERVERS,
) -> Job:
    """`program` may begin with the launcher's options."""
    launch = launcher(settings, *_ANY_DEATH_FAILS, workers=workers, servers=servers)
    return jobs.run(Command([*launch, *program], variables))


def kvbench(settings: Settings, *flags: str) -> list[str]:
    return [settings.built("bin/kvbench"), "--json", *flags]


def run_kvbench(
    settings: Settings,
    transport: Transport,
    flags: Sequence[str],
    copies: int = 1,
    workers: int = WORKERS,
    servers: int = SERVERS,
) -> Job:
    variables = kvstore_variables(transport, copies)
    return run_launched(settings, kvbench(settings, *flags), variables, workers, servers)


def run_ranks(program: Sequence[str], variables: dict[str, str]) -> Job:
    """For the programs that meet through a folder."""
    with tempfile.TemporaryDirectory() as folder:
        meeting = [f"--ranks={WORKERS}", f"--rendezvous={folder}"]
        ranks = ([*program, *meeting, f"--rank={rank}"] for rank in range(WORKERS))
        return jobs.run(*(Command(words, variables) for words in ranks))


def why_no_mpi(settings: Settings) -> str | None:
    """None if kvbench_mpi can run."""
    if "mpi" not in settings.peers:
        return "--peer leaves Open MPI out"
    if not shutil.which("mpirun"):
        return "Open MPI is absent: there is no mpirun on the PATH"
    if not jobs.run(Command(["mpirun", "--version"])).lines("Open MPI|OpenRTE"):
        return "Open MPI is absent: mpirun is another MPI's"
    if not (settings.build / "bin" / "kvbench_mpi").is_file():
        return "Open MPI was absent from the build"
    return None


def mpirun(
    transport: Transport, program: Sequence[str], ring: bool, ranks: int = WORKERS
) -> Command:
    """Recursive doubling, the plain ring, a higher eager limit and no CMA gained nothing."""
    # Without ob1, Open MPI may choose a layer that ignores the btl setting.
    parameters = {"pml": "ob1", "btl": "vader,self" if transport.shared_memory else "tcp,self"}
    parameters["btl_tcp_if_include"] = "lo"
    if ring:
        parameters |= _SEGMENTED_RING
    variables = {f"OMPI_MCA_{name}": value for name, value in parameters.items()}
    variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return Command(["mpirun", "-n", str(ranks), "--oversubscribe", *program], variables)


def run_mpi(
    settings: Settings, transport: Transport, flags: Sequence[str], ring: bool, ranks: int = WORKERS
) -> Job:
    program = [settings.built("bin/kvbench_mpi"), "--json", *flags]
    return jobs.run(mpirun(transport, program, ring, ranks))


def run_gloo(settings: Settings, flags: Sequence[str]) -> Job:
    """Gloo has no transport through shared memory."""
    return run_ranks([settings.built("bin/kvbench_gloo"), "--json", *flags], {})


def run_ps_lite(settings: Settings, transport: Transport, node: Sequence[str]) -> Job:
    """The nearest that ps-lite has to shared memory is Unix sockets."""
    # OpenMP's threads would only take the cores from the other nodes.
    variables = {"DMLC_LOCAL": str(int(transport.shared_memory)), "OMP_NUM_THREADS": "1"}
    return run_launched(settings, ["--same-command", *node], variables)


def run_mxnet(settings: Settings, transport: Transport, flags: Sequence[str]) -> Job:
    node = [python_with(settings, "mxnet"), str(PEERS_FOLDER / "mxnet_steps.py")]
    node += [settings.built("lib/libkvbench_foreign.so"), "--json", *flags]
    return run_ps_lite(settings, transport, node)


def step_time(job: Job) -> float:
    """In milliseconds. Only a job whose every weight was right after every step reports one."""
    return float(job.report()["median_ms"])


def step_times(
    title: str, settings: Settings, contenders: Mapping[Name, Callable[[], Job]]
) -> dict[Name, Runs]:
    finished = take_turns(title, settings.runs, contenders)
    return {name: Runs([step_time(job) for job in each]) for name, each in finished.items()}
