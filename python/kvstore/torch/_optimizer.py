"""`DistributedOptimizer`, which hands steps to a Trainer, and saves and joins to SyncPoints."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any, Literal, NoReturn

from torch import nn, optim

from kvstore import KVStore, LoadResult, create
from kvstore._errors import invalid, refused
from kvstore._values import Path, check_choice
from kvstore.torch._model import Model
from kvstore.torch._on_servers import OnServers
from kvstore.torch._on_workers import OnWorkers
from kvstore.torch._replica import OWN_KEYS
from kvstore.torch._sync_points import sync_points_of
from kvstore.torch._trainer import Closure, Trainer

# Keyed by the model's id, which stays unique because a trainer keeps its model alive.
_trainers_by_model: weakref.WeakValueDictionary[int, Trainer] = weakref.WeakValueDictionary()


class DistributedOptimizer(optim.Optimizer):
    """Takes an optimizer's place, and trains its parameters with the workers' mean gradient.

    Every worker makes one, which starts the model from rank 0's weights and buffers. Gradients are
    sent during `backward`. It shares `param_groups` with the optimizer, so a scheduler works on
    either.

    Args:
        optimizer: For the servers to run: SGD, Adam, AdamW, Adagrad or RMSprop. A parameter group
            may instead name any of the store's as its "updater", with "updater_options".
        model: Holds all of the optimizer's parameters, and gives the keys their names.
        store: By default that of the model's last DistributedOptimizer, or else "dist_sync" under a
            launcher and "local" without one.
        step_on: With "servers", they run the optimizer and hold its state; a script that changes
            gradients or weights by itself gets an error. With "workers", `backward` leaves the mean
            in each `grad`, so that clipping, a GradScaler and any optimizer work.
        prefix: Goes before the keys' names, to tell several models on one store apart.
    """

    # If this were True, a GradScaler would leave its scale on the wrapper, where a fused optimizer
    # would not find it.
    _step_supports_amp_scaling = False

    def __init__(
        self,
        optimizer: optim.Optimizer,
        model: nn.Module,
        store: KVStore | None = None,
        *,
        step_on: Literal["servers", "workers"] = "servers",
        prefix: str = "",
    ) -> None:
        # Optimizer.__init__ is left out: its attributes are the wrapped optimizer's.
        if not isinstance(optimizer, optim.Optimizer) or isinstance(
            optimizer, DistributedOptimizer
        ):
            raise invalid(f"cannot wrap a {type(optimizer).__name__}. Pass one of torch.optim.")
        check_choice("step_on", step_on, ("servers", "workers"))
        named = Model(model, prefix)
        if store is None:
            store = _default_store(named.module)
        self._sync_points = sync_points_of(store)
        replica = self._sync_points.replica
        kind = OnServers if step_on == "servers" else OnWorkers
        self._trainer: Trainer = kind(
            store, optimizer, named, f"{OWN_KEYS}/{len(replica.trainers)}"
        )
        replica.add(self._trainer)
        _trainers_by_model[id(named.module)] = self._trainer

    def __getattr__(self, name: str) -> Any:
        if "_trainer" not in vars(self):
            raise AttributeError(name)
        return getattr(self._trainer.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        shared = name in ("param_groups", "state", "defaults")
        object.__setattr__(self._trainer.optimizer if shared else self, name, value)

    def __getstate__(self) -> NoReturn:
        raise refused("a DistributedOptimizer cannot be copied or pickled. Use its save and load.")

    @property
    def store(self) -> KVStore:
        """It has `rank` and `num_workers`, for sharing out the data."""
        return self._trainer.store

    @property
    def steps(self) -> int:
        """The steps taken, those before a `load` or of a worker that this one replaces included."""
        return self._trainer.steps

    def step(self, closure: Closure | None = None) -> Any:  # type: ignore[override]
        """Updates the parameters and tables, and returns once the model has the new weights."""
        # A scheduler that was made before the wrapping looks for this.
        vars(self._trainer.optimizer)["_opt_called"] = True
        return self._trainer.step(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As the optimizer's. It also drops the gradients of tables' rows."""
        self._trainer.before_zero_grad()
        self._trainer.optimizer.zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """In this block, backward passes only accumulate gradients, and send nothing."""
        before, self._trainer.syncs = self._trainer.syncs, False
        try:
            yield
        finally:
            self._trainer.syncs = before

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As the optimizer's, for parameters that the model had when it was wrapped."""
        if self.store.restarted:
            raise refused(
                "a worker that replaces another cannot tell how far a later group has got. Put its "
                "parameters in the optimizer from the start, with requires_grad=False."
            )
        self._trainer.optimizer.add_param_group(param_group)
        index = len(self.param_groups) - 1
        try:
            self._sync_points.replica.configure(self._trainer, index)
        except BaseException:
            self.param_groups.pop()
            raise
        self._trainer.adopt(index)

    def state_dict(self) -> dict[str, Any]:
        """With step_on="workers", the optimizer's. Otherwise it raises: use `save`."""
        return self._holder_of_state().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """With step_on="workers", the optimizer's. Otherwise it raises: use `load`."""
        self._holder_of_state().load_state_dict(state_dict)

    def track(self, **holders: Any) -> None:
        """Has `save`, `load` and `join` cover these too, as in `track(scheduler=scheduler)`.

        Each has `state_dict` and `load_state_dict`, or is a dict, which is restored in place. One
        worker's state goes to all.
        """
        for name, holder in holders.items():
            self._sync_points.replica.track(name, holder)

    def join(self) -> None:
        """Lets the others train on without this worker, until all have called it. Collective.

        All then have the weights, buffers, optimizer state, tracked state and `steps` of the worker
        that took the most steps.
        """
        self._sync_points.join()

    def save(self, path: Path, *, keep: int = 2, allow_nan: bool = False) -> None:
        """`join`, and then a checkpoint of all that it covers, and of the tables. Collective.

        Like `join` and `load`, it covers every DistributedOptimizer on the store.

        Args:
            keep: How many generations stay at `path`, with the new one.
            allow_nan: Otherwise NaN in a trained parameter or its state raises, and nothing is
                saved.
        """
        self._sync_points.save(path, keep, allow_nan)

    def save_every(
        self, period: int, path: Path, *, keep: int = 2, allow_nan: bool = False
    ) -> bool:
        """For the top of each step: saves, and returns True, at multiples of `period` steps.

        Workers that wait in `join` or `save` meanwhile need not call it.
        """
        return self._sync_points.save_every(period, self._trainer, path, keep, allow_nan)

    def load(self, path: Path) -> LoadResult:
        """Goes on from a checkpoint, with any number of workers and servers. Collective.

        It raises if the checkpoint lacks a part of the model. The result's `unexpected_keys` are
        those that only the checkpoint has.

        In a worker that replaces another, it only restores the buffers and the tracked state of the
        job's last save, load or join.
        """
        return self._sync_points.load(path)

    def _holder_of_state(self) -> optim.Optimizer:
        if self._trainer.step_on == "servers":
            raise refused("the optimizer's state is on the servers. Use its save and load.")
        return self._trainer.optimizer


def _default_store(model: nn.Module) -> KVStore:
    if earlier := _trainers_by_model.get(id(model)):
        return earlier.store
    launched = os.environ.keys() & {"DMLC_ROLE", "DMLC_NUM_WORKER"}
    return _launched_store() if launched else create("local")


@functools.cache
def _launched_store() -> KVStore:
    return create("dist_sync")
