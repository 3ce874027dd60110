"""A worker's copy of all that is trained through one store: models, optimizers and tracked objects.

At a sync point, the furthest worker publishes its replica to the store, and all workers fetch it.
"""

import warnings
from collections.abc import MutableMapping
from typing import Any

from torch import Tensor, optim

from kvstore import KVStore
from kvstore._errors import invalid, refused
from kvstore.torch._embedding import TableModule
from kvstore.torch._pages import Pages, serialize
from kvstore.torch._tensors import pull_into, stored_form
from kvstore.torch._trainer import Trainer

OWN_KEYS = "kvstore.torch"
WEIGHTS_ONLY = "To take only its weights and tables, call the store's load before the wrapping."


class Replica:
    def __init__(self, store: KVStore) -> None:
        self.store = store
        self.trainers: list[Trainer] = []
        self.pages = Pages(store, f"{OWN_KEYS}/state")
        self._tracked: dict[str, Any] = {}
        self._owners: dict[str, Tensor | TableModule] = {}
        self._assigned: set[str] = set()

    def add(self, trainer: Trainer) -> None:
        """Creates the keys that are new, and starts the model from rank 0's values."""
        tensors, tables = trainer.model.tensors(), trainer.model.tables()
        known = self._owners | self._tensors()
        for key, owner in (tensors | tables).items():
            if known.get(key, owner) is not owner:
                raise invalid(
                    f"another model on this store has a '{key}' too. Give each model its own "
                    'prefix, such as prefix="critic.".'
                )
        for key, table in tables.items():
            if key not in known and table._binding is not None:
                raise invalid(
                    f"the rows of '{key}' are in another table, and would not come along. Give all "
                    "of a model's optimizers the same module and store. For a new store, build the "
                    "model anew and load a checkpoint."
                )
        groups = range(len(trainer.optimizer.param_groups))
        for index in groups:
            self.configure(trainer, index)
        new = {key: tensor for key, tensor in tensors.items() if key not in known}
        self.store.init(list(new), [stored_form(tensor) for tensor in new.values()])
        for key, table in tables.items():
            if key not in known:
                table._create(self.store, key)
        pull_into(self.store, new)
        self._owners |= tensors | tables
        for index in groups:
            trainer.adopt(index)
        trainer.start()
        self.trainers.append(trainer)

    def configure(self, trainer: Trainer, index: int) -> None:
        for key in trainer.keys_of(trainer.optimizer.param_groups[index]):
            if any(key in other.trained for other in self.trainers):
                raise invalid(
                    f"'{key}' is in another DistributedOptimizer on this store. Keep to that one "
                    "and change its param_groups, or pass a new store."
                )
        trainer.configure(index)

    def track(self, name: str, holder: Any) -> None:
        has_state = hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")
        if not has_state and not isinstance(holder, MutableMapping):
            raise invalid(
                f"'{name}' is a {type(holder).__name__}, which cannot be restored in place. Track "
                "a dict, or an object with state_dict and load_state_dict."
            )
        self._tracked[name] = holder

    def snapshot(self) -> bytes:
        """Serializes the state that has no key of its own."""
        scheduled = any("initial_lr" in t.optimizer.param_groups[0] for t in self.trainers)
        tracked = self._tracked.values()
        if scheduled and not any(isinstance(t, optim.lr_scheduler.LRScheduler) for t in tracked):
            warnings.warn(
                "the optimizer has a scheduler, whose state will not be saved or shared. "
                "Call optimizer.track(scheduler=scheduler).",
                stacklevel=1,
            )
        return serialize(
            {
                "keys": sorted(self._owners),
                "steps": [trainer.steps for trainer in self.trainers],
                "step_on": [trainer.step_on for trainer in self.trainers],
                "optimizers": [trainer.state() for trainer in self.trainers],
                "modules": [trainer.model.extra_state() for trainer in self.trainers],
                "tracked": {name: _state_of(holder) for name, holder in self._tracked.items()},
            }
        )

    def stepped_on_workers(self) -> list[tuple[str, list[Any]]]:
        """Each parameter that the servers do not train, by key, with its optimizer's state."""
        return [
            (key, [parameter, *trainer.optimizer.state.get(parameter, {}).values()])
            for trainer in self.trainers
            for key, parameter in trainer.trained.items()
            if not trainer.updates_on_servers(key)
        ]

    def find_nan(self) -> int:
        """The index in `stepped_on_workers` of the first parameter with NaN, or -1."""
        for place, (_, values) in enumerate(self.stepped_on_workers()):
            if any(isinstance(value, Tensor) and value.isnan().any() for value in values):
                return place
        return -1

    def total_steps(self) -> int:
        return sum(trainer.steps for trainer in self.trainers)

    def publish(self, snapshot: bytes) -> None:
        """Stores the state that only workers have. One worker calls it while the others sit out."""
        tensors = self._tensors()
        for trainer in self.trainers:
            for key in filter(trainer.updates_on_servers, trainer.trained):
                tensors.pop(key, None)
        if new := [key for key in tensors if key not in self._assigned]:
            self.store.set_optimizer("assign", key=new)
            self.store.set_compression("none", key=new)
            self._assigned.update(new)
        if tensors:
            values = [stored_form(tensor) for tensor in tensors.values()]
            self.store.push(list(tensors), values, async_op=True).wait()
        self.pages.write(snapshot, self.total_steps())

    def fetch(self) -> list[int]:
        """Takes on what was last published, and the servers' weights. Returns its steps."""
        state = self.pages.read()
        self._check_fits(state)
        pull_into(self.store, self._tensors())
        for index, trainer in enumerate(self.trainers):
            trainer.after_pull()
            trainer.restore(state["optimizers"][index])
            if extra_state := state["modules"][index]:
                trainer.model.module.load_state_dict(extra_state, strict=False)
        for name, holder in self._tracked.items():
            _restore(holder, state["tracked"][name])
        return list(state["steps"])

    def _tensors(self) -> dict[str, Tensor]:
        return {key: each for t in self.trainers for key, each in t.model.tensors().items()}

    def _check_fits(self, state: Any) -> None:
        step_on = [trainer.step_on for trainer in self.trainers]
        if state["step_on"] != step_on:
            raise refused(
                f"the checkpoint's optimizers step on {state['step_on']}, but these on {step_on}. "
                f"Wrap them as before. {WEIGHTS_ONLY}"
            )
        missing = self._owners.keys() - state["keys"] | self._tracked.keys() - state["tracked"]
        if missing:
            extra = sorted(set(state["keys"]) - self._owners.keys())
            raise refused(
                f"the checkpoint lacks {', '.join(map(repr, sorted(missing)))}"
                + (f", and only it has {', '.join(map(repr, extra))}" if extra else "")
                + ". Build the model, and call track(), as the job that saved it did."
            )
        if untracked := state["tracked"].keys() - self._tracked.keys():
            warnings.warn(
                f"{', '.join(map(repr, sorted(untracked)))} was saved, but is not restored. "
                "Call optimizer.track before load.",
                stacklevel=1,
            )


def _state_of(holder: Any) -> Any:
    return dict(holder) if isinstance(holder, MutableMapping) else holder.state_dict()


def _restore(holder: Any, state: Any) -> None:
    if isinstance(holder, MutableMapping):
        holder.clear()
        holder.update(state)
    else:
        holder.load_state_dict(state)
