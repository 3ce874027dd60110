"""What the features and the interfaces share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

Array = np.ndarray[Any, Any]
Calls = dict[str, Callable[[], object]]

# What each call does with a batch. A call returns when its work is done.
CALLS = {
    "init": "creates the keys from rank 0's outs",
    "pull": "reads the keys into outs",
    "pushpull": "sets the keys and outs to the sum of all ranks' values, in one call",
    "pushpull_each": "does the same with a call for each key",
    "table": "creates a table with the batch's name, whose first values are standard normal",
    "push_rows": "sets the rows with the batch's ids to the sum of all ranks' values",
    "pull_rows": "reads those rows into outs",
    "barrier": "waits for every rank",
    "broadcast": "overwrites outs with rank 0's",
    "allreduce": "overwrites outs with the sum of all ranks' outs",
    "connect": "connects a reader",
    "read": "reads the keys into outs, through that reader",
    "save": "writes the checkpoint",
    "load": "restores the keys from the checkpoint",
    "export": "converts the checkpoint to one file",
    "read_export": "reads that file into outs",
}


class Batch:
    """Keys of one size, or as many rows of a table. Each has a row of `values` and of `outs`."""

    def __init__(self, name: str, count: int, size: int, codec: str, folder: Path) -> None:
        self.name = name
        self.codec = codec
        self.keys = [f"{name}.{index}" for index in range(count)]
        self.ids = np.random.default_rng(0).permutation(count) * 1_000_003
        # Unlike zeros, ones leave no page to be faulted in while a call is timed.
        self.values = np.ones((count, size), np.float32)
        self.outs = np.ones((count, size), np.float32)
        self.checkpoint = folder / "checkpoint"
        self.export = folder / "export"
        self.job_file = folder / "job"


@dataclass(frozen=True)
class Place:
    """Where a rank runs. Only those that no launcher starts need the last three."""

    build: Path
    # The interface's name on the command line.
    interface: str
    rank: int = 0
    ranks: int = 1
    rendezvous: Path | None = None


class Interface(Protocol):
    """One rank of a job."""

    rank: int
    ranks: int

    def bind(self, batch: Batch) -> Calls:
        """Those of CALLS that it has, with the batch's codec. They are good until the next bind."""

    def close(self) -> None:
        """Leaves the job."""
