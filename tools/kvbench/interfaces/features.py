"""How each feature is timed and checked, through any interface."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from interfaces.batch import Array, Batch, Interface

# The number of keys, and the floats in each.
SIZES = {"small": (1, 16), "list": (1000, 256), "large": (1, 16 << 20), "many": (100_000, 64)}

# The numbers repeat after so many draws.
_DRAWS = 1024
# Every codec rounds this factor away, so a push that was not compressed shows.
_JUST_OVER_ONE = 1 + 2**-13

# Milliseconds, by the heading of their row.
Times = dict[str, float]


class WrongResultError(Exception):
    pass


class Numbers:
    """Random multiples of 0.5, whose sums are exact. Each draw moves along one array of them."""

    def __init__(self, shape: tuple[int, int], ranks: int, levels: int) -> None:
        self._shape = shape
        self._floats = shape[0] * shape[1]
        self._ranks = ranks
        self._first = 0
        length = self._floats + _DRAWS * ranks
        whole = np.random.default_rng(0).integers(levels, size=length + ranks, dtype=np.uint8)
        self._numbers = whole * np.float32(0.5)
        self._sums = np.asarray(sum(self._numbers[rank : rank + length] for rank in range(ranks)))

    def draw(self) -> None:
        self._first = (self._first + self._ranks) % (_DRAWS * self._ranks)

    def of(self, rank: int) -> Array:
        return self._numbers[self._first + rank :][: self._floats].reshape(self._shape)

    def total(self) -> Array:
        return self._sums[self._first :][: self._floats].reshape(self._shape)


class Trial:
    """One rank's batch, and the calls on it."""

    def __init__(self, interface: Interface, size: str, folder: Path) -> None:
        self.interface = interface
        self.folder = folder
        self._shape = SIZES[size]
        self._batches = 0
        self._wide = Numbers(self._shape, interface.ranks, levels=256)
        # 2bit sends only 0 and its threshold exactly.
        self._narrow = Numbers(self._shape, interface.ranks, levels=2)
        self.new_keys()

    def new_keys(self, codec: str = "none") -> None:
        self._batches += 1
        self.batch = Batch(f"b{self._batches}", *self._shape, codec, self.folder)
        self.calls = self.interface.bind(self.batch)
        self.numbers = self._wide if codec == "none" else self._narrow
        self.created = False

    def draw(self, array: Array) -> None:
        """Fills `array` with new numbers, so that a call which does nothing fails its check."""
        self.numbers.draw()
        array[:] = self.numbers.of(self.interface.rank)

    def time(self, *calls: str) -> float:
        """In milliseconds. The barriers keep other ranks' filling and checking out of it."""
        functions = [self.calls[call] for call in calls]
        self.calls["barrier"]()
        began = time.perf_counter()
        for function in functions:
            function()
        took = time.perf_counter() - began
        self.calls["barrier"]()
        return 1000 * took

    def check(self, expected: Array, reading: str | None = None) -> None:
        """Compares outs, after the call `reading`. An interface without it writes them itself."""
        if reading in self.calls:
            self.batch.outs.fill(-1)
            self.calls[reading]()
        if wrong := np.count_nonzero(self.batch.outs != expected):
            raise WrongResultError(f"{wrong} values are wrong")


def _init(trial: Trial) -> Times:
    if trial.created:
        trial.new_keys()
    trial.created = True
    trial.draw(trial.batch.outs)
    took = trial.time("init")
    trial.check(trial.numbers.of(0), "pull")
    return {"Init": took}


def _pushpull(trial: Trial, call: str = "pushpull", title: str = "PushPull") -> Times:
    if not trial.created and "init" in trial.calls:
        _init(trial)
    trial.draw(trial.batch.values)
    if trial.batch.codec != "none":
        trial.batch.values *= _JUST_OVER_ONE
        title += f" with {trial.batch.codec}"
    took = trial.time(call)
    trial.check(trial.numbers.total())
    return {title: took}


def _checkpoint(trial: Trial) -> Times:
    _pushpull(trial)
    saved = trial.numbers.total()
    times = {"Save": trial.time("save")}
    _pushpull(trial)
    times["Load"] = trial.time("load")
    trial.check(saved, "pull")
    if "export" in trial.calls:
        times["Export"] = trial.time("export")
        trial.check(saved, "read_export")
    return times


def _read(trial: Trial) -> Times:
    _pushpull(trial)
    trial.batch.outs.fill(-1)
    took = trial.time("read")
    trial.check(trial.numbers.total())
    return {"A reader's Pull": took}


def _unseen_rows(trial: Trial) -> Times:
    trial.batch.outs.fill(-1)
    took = trial.time("pull_rows")
    if not (abs(trial.batch.outs.mean()) < 0.02 and abs(trial.batch.outs.std() - 1) < 0.02):
        raise WrongResultError("the rows are not standard normal")
    return {"Pull unseen rows": took}


def _rows(trial: Trial) -> Times:
    trial.draw(trial.batch.values)
    took = trial.time("push_rows", "pull_rows")
    trial.check(trial.numbers.total())
    return {"Push and pull rows": took}


def _barrier(trial: Trial) -> Times:
    arrived = trial.folder / "arrived"
    if trial.interface.rank == trial.interface.ranks - 1 and not arrived.exists():
        time.sleep(0.05)
        arrived.touch()
    trial.calls["barrier"]()
    if not arrived.exists():
        raise WrongResultError("it did not wait for the last rank")
    return {"Barrier": trial.time("barrier")}


def _collective(trial: Trial, call: str) -> Times:
    trial.draw(trial.batch.outs)
    took = trial.time(call)
    trial.check(trial.numbers.of(0) if call == "broadcast" else trial.numbers.total())
    return {call.capitalize(): took}


@dataclass(frozen=True)
class Feature:
    # An interface that lacks this call lacks the feature.
    call: str
    # Uses the feature once, and raises if the result is wrong.
    use: Callable[[Trial], Times]
    # For each size at which it runs. With 3 or more, the median leaves out the cold first use.
    repeats: dict[str, int]
    # A call that comes first, once.
    setup: str | None = None
    codec: str = "none"

    def medians(self, trial: Trial, repeats: int) -> Times:
        if trial.batch.codec != self.codec:
            trial.new_keys(self.codec)
        if self.call not in trial.calls:
            return {}
        if self.setup:
            trial.calls[self.setup]()
        uses = [self.use(trial) for _ in range(repeats)]
        return {title: statistics.median(use[title] for use in uses) for title in uses[0]}


_ONE_ARRAY = {"small": 100, "large": 5}
_KEYS = _ONE_ARRAY | {"list": 5}
_ROWS = {"list": 9, "many": 3}
_SLOW = {"small": 9, "list": 3, "large": 3, "many": 1}
_each = partial(_pushpull, call="pushpull_each", title="PushPull, a call each")

# A checkpoint holds every key, so the features that make more keys come after it.
FEATURES = {
    "checkpoint": Feature("save", _checkpoint, _SLOW),
    "pushpull": Feature("pushpull", _pushpull, _KEYS | {"many": 1}),
    "each": Feature("pushpull_each", _each, {"list": 5}),
    "reader": Feature("read", _read, _KEYS, setup="connect"),
    "barrier": Feature("barrier", _barrier, {"small": 100}),
    "broadcast": Feature("broadcast", partial(_collective, call="broadcast"), _ONE_ARRAY),
    "allreduce": Feature("allreduce", partial(_collective, call="allreduce"), _ONE_ARRAY),
    "unseen-rows": Feature("table", _unseen_rows, _ROWS, setup="table"),
    "rows": Feature("table", _rows, _ROWS | {"small": 100}, setup="table"),
    "init": Feature("init", _init, _SLOW),
} | {
    codec: Feature("pushpull", _pushpull, _KEYS, codec=codec)
    for codec in ("float16", "bfloat16", "2bit")
}
