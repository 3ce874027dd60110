"""What the two kinds of step share: OnServers and OnWorkers both derive from Trainer.

DistributedOptimizer calls a trainer on the training thread. Its gradient hooks run in `backward`,
on autograd's threads.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.utils.weak import WeakTensorKeyDictionary

from kvstore import Future, KVStore
from kvstore._errors import invalid, refused
from kvstore.torch._embedding import ROWS_PRIORITY
from kvstore.torch._model import Model
from kvstore.torch._row_gradient import RowGradient, Rows
from kvstore.torch._settings import Group, ServerGroup, Settings, settings_of
from kvstore.torch._tensors import as_real, new_buffer

Closure = Callable[[], Any]

# Each parameter's hook, so that training through a new store ends that through an old one.
_hooks = WeakTensorKeyDictionary()  # type: ignore[no-untyped-call]


def has_rounds(store: KVStore) -> bool:
    return store.type not in ("dist_async", "dist_ssp")


class Slot:
    """A parameter, and the buffer that carries its gradient out and the store's answer back."""

    def __init__(self, store: KVStore, key: str, parameter: Tensor, index: int) -> None:
        self.key = key
        self.parameter = parameter
        self.index = index
        self.buffer = new_buffer(store, parameter)
        self.transfer: Future | None = None
        self._store = store

    def send(self) -> None:
        """Without a gradient, it sends zeros: in a mean, this worker's batch still counts."""
        gradient = self.parameter.grad
        if gradient is None:
            self.buffer.zero_()
        elif gradient.is_sparse:
            self.buffer.zero_().add_(gradient.detach())
        else:
            self.buffer.copy_(as_real(gradient))
        # The first layers' gradients come last, and their answers are awaited first.
        self.transfer = self._store.pushpull(
            self.key, self.buffer, self.buffer, priority=-self.index, async_op=True
        )

    def receive(self) -> bool:
        """Returns whether the buffer has an answer."""
        if self.transfer is None:
            return False
        self.transfer.wait()
        self.transfer = None
        return True


class Trainer(abc.ABC):
    """Trains one optimizer's parameters. `name` begins the keys that it needs for itself."""

    step_on: str

    def __init__(self, store: KVStore, optimizer: optim.Optimizer, model: Model, name: str) -> None:
        self.store = store
        self.optimizer = optimizer
        self.model = model
        self.name = name
        self.steps = 0
        self.syncs = True
        # The parameters in the optimizer, by key.
        self.trained: dict[str, Tensor] = {}
        self._parameters = model.parameters()
        self._keys = {parameter: key for key, parameter in self._parameters.items()}
        self._indices = {key: index for index, key in enumerate(self._parameters)}
        self._table_modules = model.tables()
        self._tables: dict[str, RowGradient] = {}
        # By the index of the optimizer's group, since loading its state replaces the groups.
        self._server_groups: dict[int, ServerGroup] = {}
        # In each step, this key counts the workers that have a gradient for each parameter. Its
        # name is saved in checkpoints, and has its size, so another model's cannot clash in a load.
        self._usage_key = f"{name}/roll_call_{self.step_on}_{len(self._parameters)}"

    def keys_of(self, group: Group) -> list[str]:
        for parameter in group["params"]:
            if parameter not in self._keys:
                raise invalid(
                    f"the optimizer has a parameter of shape {list(parameter.shape)} that was not "
                    "in the model. Pass a module that holds all, such as a torch.nn.ModuleList."
                )
        # Quantized weights are integers, and never have a gradient.
        trainable = (p for p in group["params"] if p.is_floating_point() or p.is_complex())
        return list(dict.fromkeys(self._keys[parameter] for parameter in trainable))

    def configure(self, index: int) -> None:
        """Has the servers check a group's settings. An updater may need that before an init."""
        if keys := self._server_keys(self.optimizer.param_groups[index]):
            group = ServerGroup(self.store, keys)
            group.use(self._settings(index))
            self._server_groups[index] = group

    def adopt(self, index: int) -> None:
        """Begins to train a group that has been configured, and whose keys exist."""
        keys = self.keys_of(self.optimizer.param_groups[index])
        self._add({key: self._parameters[key] for key in keys})
        for key in keys:
            parameter = self.trained[key] = self._parameters[key]
            if table := self._table_modules.get(key):
                binding = table._bound()
                ids = torch.empty(0, dtype=torch.int64)
                no_rows = Rows(ids, torch.empty(0, table.embedding_dim, dtype=binding.dtype))
                binding.gradient = self._tables[key] = RowGradient(key, parameter, no_rows)
            _set_hook(parameter, functools.partial(self._after_accumulation, key))

    @abc.abstractmethod
    def start(self) -> None:
        """Creates the trainer's own keys, once the first groups have been adopted."""

    @abc.abstractmethod
    def step(self, closure: Closure | None) -> Any: ...

    @abc.abstractmethod
    def before_zero_grad(self) -> None: ...

    def before_sync_point(self) -> None:  # noqa: B027
        """Raises if a join, save or load would now lose something."""

    def after_pull(self) -> None:  # noqa: B027
        """Called once the store's weights have been copied into the model."""

    @abc.abstractmethod
    def catch_up(self, steps: int) -> None:
        """Advances to the furthest worker's `steps`, while the others sit out any rounds."""

    @abc.abstractmethod
    def state(self) -> Any:
        """The part of the optimizer's state that the servers do not hold."""

    @abc.abstractmethod
    def restore(self, state: Any) -> None: ...

    @abc.abstractmethod
    def updates_on_servers(self, key: str) -> bool: ...

    @abc.abstractmethod
    def _add(self, parameters: dict[str, Tensor]) -> None: ...

    @abc.abstractmethod
    def _on_gradient(self, key: str, gradient: Tensor) -> None: ...

    def _server_keys(self, group: Group) -> list[str]:
        return [key for key in self.keys_of(group) if self.updates_on_servers(key)]

    def _settings(self, index: int) -> Settings:
        group = self.optimizer.param_groups[index]
        return settings_of(self.optimizer, group, for_tables=self.step_on == "workers")

    def _send_settings(self) -> None:
        for index, group in self._server_groups.items():
            group.use(self._settings(index))

    def _init_keys(self, values: dict[str, Tensor], mean: bool) -> None:
        """Creates keys that train nothing, and only hand a round's sum or mean back."""
        self.store.set_optimizer("assign", key=list(values), mean=mean)
        self.store.init(list(values), list(values.values()))

    def _exchange_usage(self, usage: Tensor) -> Future:
        return self.store.pushpull(
            self._usage_key, usage, usage, priority=ROWS_PRIORITY, async_op=True
        )

    def _after_accumulation(self, key: str, parameter: Tensor) -> None:
        if key in self._tables:
            self._tables[key].accumulate()
        if parameter.grad is not None:
            self._on_gradient(key, parameter.grad)

    def _push_tables(self, used: list[str]) -> list[Future]:
        """A worker that has no rows for a used table pushes none, and so counts in the mean."""
        for key, gradient in self._tables.items():
            if self._table_modules[key]._bound().gradient is not gradient:
                raise refused(
                    f"since load_weights, '{key}' reads another table than the optimizer trains. "
                    "Give load_weights a model of its own, and resume with the optimizer's load()."
                )
        pushes = []
        if unused := [key for key in self._tables if key not in used]:
            pushes.append(self.store.skip(unused))
        for key in unused:
            self._tables[key].total()
        if used:
            ids, gradients = zip(*(self._tables[key].total() for key in used), strict=True)
            pushes.append(
                self.store.push_rows(used, ids, gradients, priority=ROWS_PRIORITY, async_op=True)
            )
        return pushes


def _set_hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
    if parameter in _hooks:
        _hooks[parameter].remove()
    # A frozen parameter takes no hook, but may be thawed later.
    was_trained = parameter.requires_grad
    parameter.requires_grad_(True)
    _hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    parameter.requires_grad_(was_trained)
