"""Optimizers written in Python, and their registration with the extension.

The library calls an updater with the GIL held: on a server's lane threads, or in a local store on
the thread that runs the push.
"""

import dataclasses
import functools
import importlib
import os
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kvstore import _core
from kvstore._arrays import NumPyArray
from kvstore._errors import Error, ErrorCode, invalid
from kvstore._values import Option, Path, plain_options


@dataclasses.dataclass(slots=True)
class UpdateArgs:
    """One update of one block of a key, or of some rows.

    The arrays have one shape and type, and a key of a half type is seen as float32. They are flat,
    unless the updater asked for whole tensors, or has a row for each of `ids`. They are copies:
    what `weight` and `state` hold when the updater returns is stored.
    """

    key: str
    offset: int
    """The index of the block's first element within the key."""
    step: int
    """Counts this block's updates by this updater, from 1."""
    hyperparameters: Mapping[str, Any]
    """The updater's defaults, overridden by what the worker set. Numbers are floats."""
    weight: NumPyArray
    gradient: NumPyArray
    """The sum, or the mean, of the round's pushes."""
    state: list[NumPyArray]
    """Zeros at first. The store replicates and saves it: keep nothing elsewhere."""
    contributors: int
    """How many workers' pushes `gradient` is made of."""
    ids: NumPyArray | None
    """After a push of rows, distinct int64 ids, which are some of those that the round named."""


@dataclasses.dataclass(frozen=True)
class Updater:
    """An optimizer written in Python. Only its name travels, so the servers must import it."""

    update: Callable[[UpdateArgs], None]
    """Changes `weight` and `state`. If it raises, the job fails with its traceback. It may be
    called on several threads at once."""
    _: dataclasses.KW_ONLY
    defaults: Mapping[str, Option] = dataclasses.field(default_factory=dict)
    """Every hyperparameter, with its default. Other names, and other kinds, are refused."""
    check: Callable[[Mapping[str, Any]], None] | None = None
    """Raises to refuse hyperparameters, which fails the `set_optimizer` call that gave them."""
    num_states: int = 0
    """How many arrays `UpdateArgs.state` holds."""
    whole_tensor: bool = False
    """Keeps the updater's keys in one block, with their shapes."""
    deterministic: bool = False
    """Promises equal bits from equal arguments. A shard's second copy then runs the updater too,
    instead of being sent the weight and all state after each update."""


def import_updaters(modules: Iterable[str]) -> dict[str, Updater]:
    """Each module's updaters, by the names of their variables."""
    updaters: dict[str, Updater] = {}
    for module in modules:
        try:
            members = vars(importlib.import_module(module))
        except ModuleNotFoundError as error:
            raise Error(
                ErrorCode.NOT_FOUND,
                f"cannot import '{module}': {error}. Name a module that is on the module path.",
            ) from error
        found = {name: value for name, value in members.items() if isinstance(value, Updater)}
        if not found:
            raise invalid(f"module '{module}' has no updater. Add `name = kvstore.Updater(...)`.")
        for name, updater in found.items():
            if updaters.setdefault(name, updater) is not updater:
                raise invalid(f"two modules have an updater named '{name}'. Rename one.")
    return updaters


def make_registry(
    updaters: Mapping[str, Updater] | None, plugins: Sequence[Path]
) -> _core.Registry:
    registry = _core.Registry()
    for name, updater in (updaters or {}).items():
        if not isinstance(updater, Updater):
            raise invalid(f"updater '{name}' is {updater!r}. Wrap it in kvstore.Updater.")
        registry.add_updater(
            name,
            _reporting(functools.partial(_run_update, updater.update)),
            _reporting(updater.check) if updater.check else None,
            plain_options(updater.defaults),
            updater.num_states,
            updater.whole_tensor,
            updater.deterministic,
        )
    for path in plugins:
        registry.load_plugin(os.fsencode(path))
    return registry


def _reporting(function: Callable[..., None]) -> Callable[..., bytes | None]:
    """Wraps a user's function to return its exception as text, which is sent to every node."""

    def call(*arguments: object) -> bytes | None:
        try:
            function(*arguments)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            users = traceback.format_list([each for each in frames if each.filename != __file__])
            text = "".join(traceback.format_exception_only(error) + users).rstrip()
            return text.encode(errors="backslashreplace")
        return None

    return call


def _run_update(update: Callable[[UpdateArgs], object], *fields: Any) -> None:
    args = UpdateArgs(*fields)
    stored = [args.weight, *args.state]
    returned = update(args)
    if returned is not None and returned is not args.weight:
        raise TypeError("an updater's result is not used. Change args.weight, and return nothing.")
    results = [args.weight, *args.state]
    if [np.shape(array) for array in results] != [array.shape for array in stored]:
        raise ValueError("args.weight or args.state has changed its shape. Keep them as they came.")
    # Copied first, since one result may be, or view, another stored array.
    assigned = [
        (old, np.array(new)) for old, new in zip(stored, results, strict=True) if new is not old
    ]
    for old, new in assigned:
        np.copyto(old, new)
