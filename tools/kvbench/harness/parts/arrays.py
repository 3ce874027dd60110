"""What the kind of array costs: half types over float32, and PyTorch tensors over NumPy's."""

from collections.abc import Iterator
from functools import partial

from harness import systems
from harness.figures import time_in_turns
from harness.parts import interfaces
from harness.report import Cell, Table, judged
from harness.settings import SHM, Settings

STEPS = 10
LISTS = 50

# For a key and two kinds of array, the most that the first's time may be over the second's.
TARGETS = {
    ("One of 16M elements", "float16", "float32"): 1.0,
    ("One of 16M elements", "bfloat16", "float32"): None,
    ("A list of 1,000 of 1 KiB", "torch", "numpy"): 1.3,
}


def _large_key(settings: Settings, dtype: str) -> float:
    flags = ["--workload=large", f"--dtype={dtype}", f"--steps={settings.steps or STEPS}"]
    return systems.step_time(systems.run_kvbench(settings, SHM, flags, copies=2))


def _list(settings: Settings, interface: str) -> float:
    flags = ["--feature=pushpull", f"--repeats={settings.steps or LISTS}"]
    return interfaces.time_features(settings, interface, "list", flags)["PushPull"]


def measure(settings: Settings) -> Iterator[Table]:
    contenders = {x: partial(_large_key, settings, x) for x in ("float16", "float32", "bfloat16")}
    contenders |= {x: partial(_list, settings, x) for x in ("torch", "numpy")}
    times = time_in_turns("arrays", settings.runs, contenders)
    rows = []
    for (keys, kind, other), limit in TARGETS.items():
        row: dict[str, Cell] = {"Keys": keys, "As": kind, "ms": times[kind]}
        row |= {"Over": other, "Its ms": times[other]}
        rows.append(row | judged(times[kind].over(times[other]), limit))
    yield Table("A step through shared memory, with two copies.", rows)
