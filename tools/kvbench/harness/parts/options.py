"""What a secret, encryption and a timeline add to a step."""

import tempfile
from collections.abc import Iterator
from functools import partial

from harness import systems
from harness.jobs import Job
from harness.report import Cell, Table
from harness.settings import SERVERS, WORKERS, Settings, Transport

WORKLOADS = ("resnet50", "small-keys")
BASELINE = "No secret"
NO_SECRET = "KVSTORE_SECRET="
EVERYWHERE = {BASELINE: [NO_SECRET], "A secret": [], "A timeline": ["KVSTORE_TIMELINE_DIR={}"]}
ON_A_NETWORK = {
    "Encrypted": ["KVSTORE_ENCRYPT=1"],
    "zmq, no secret": ["KVSTORE_VAN=zmq", NO_SECRET],
    "zmq, encrypted": ["KVSTORE_VAN=zmq"],
}


def _run(settings: Settings, transport: Transport, workload: str, variables: list[str]) -> Job:
    with tempfile.TemporaryDirectory() as folder:
        # Set after the launcher, which would fill in an empty secret.
        program = ["--same-command", "env", *(each.format(folder) for each in variables)]
        flags = [f"--workload={workload}", f"--steps={settings.steps or 0}"]
        program += systems.kvbench(settings, *flags)
        return systems.run_launched(settings, program, systems.kvstore_variables(transport, 1))


def measure(settings: Settings) -> Iterator[Table]:
    for transport in settings.transports:
        options = EVERYWHERE | ({} if transport.shared_memory else ON_A_NETWORK)
        rows: dict[str, dict[str, Cell]] = {name: {"With": name} for name in options}
        for workload in WORKLOADS:
            step = partial(_run, settings, transport, workload)
            times = systems.step_times(
                f"options, {workload}, {transport.title}",
                settings,
                {name: partial(step, variables) for name, variables in options.items()},
            )
            for name, row in rows.items():
                row[f"{workload}, ms"] = times[name]
                row[f"{workload}, ratio"] = times[name].over(times[BASELINE])
        yield Table(
            f"A step over {transport.title}, with {WORKERS} workers, {SERVERS} servers and one "
            "copy, over the same with no secret.",
            list(rows.values()),
        )
