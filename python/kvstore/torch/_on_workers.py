"""Steps in which the servers average the gradients, and each worker runs the optimizer."""

from typing import Any

import torch
from torch import Tensor, optim

from kvstore import KVStore
from kvstore._errors import invalid, refused
from kvstore.torch._model import Model
from kvstore.torch._settings import Group
from kvstore.torch._tensors import as_real
from kvstore.torch._trainer import Closure, Slot, Trainer, has_rounds


class OnWorkers(Trainer):
    step_on = "workers"

    def __init__(self, store: KVStore, optimizer: optim.Optimizer, model: Model, name: str) -> None:
        super().__init__(store, optimizer, model, name)
        if not has_rounds(store):
            raise invalid(
                f'a {store.type} store has no rounds to average in. Use "dist_sync", or '
                'step_on="servers".'
            )
        if store.restarted:
            raise refused(
                'with step_on="workers", the optimizer\'s state died with the worker that this one '
                "replaces. Start the job again from its checkpoint."
            )
        self._slots: dict[str, Slot] = {}
        self._loss_key = f"{name}/loss"
        self._in_pass = False
        self._is_averaged = False
        # The gradients' versions, kept if another worker got the average only at step(). That is
        # too late to clip it, so this worker must not change its own copy either.
        self._versions: dict[str, int] = {}

    def start(self) -> None:
        self._init_keys({self._usage_key: self._usage(at_step=False)}, mean=False)
        self._init_keys({self._loss_key: torch.zeros((), dtype=torch.float64)}, mean=True)

    def updates_on_servers(self, key: str) -> bool:
        return key in self._table_modules

    def _server_keys(self, group: Group) -> list[str]:
        keys = super()._server_keys(group)
        if "updater" in group and keys != self.keys_of(group):
            raise invalid(
                'with step_on="workers", only tables are updated on the servers. Take the other '
                'parameters out of the group that has an "updater".'
            )
        return keys

    def _add(self, parameters: dict[str, Tensor]) -> None:
        slots = {
            key: Slot(self.store, f"{self.name}/gradient/{key}", parameter, self._indices[key])
            for key, parameter in parameters.items()
        }
        self._init_keys({slot.key: slot.buffer.zero_() for slot in slots.values()}, mean=True)
        self._slots |= slots

    def _on_gradient(self, key: str, gradient: Tensor) -> None:
        self._is_averaged = False
        if not self.syncs:
            return
        if self._slots[key].transfer is not None:
            raise refused(
                f"'{key}' got a second gradient before its first was averaged. Give "
                "torch.utils.checkpoint use_reentrant=False, and do not go on after a backward() "
                "that raised."
            )
        if not self._in_pass:
            self._in_pass = True
            torch.autograd.Variable._execution_engine.queue_callback(self._average)
        self._slots[key].send()

    def _average(self, at_step: bool = False) -> None:
        """Ends a backward pass. The gradients that had accumulated are averaged again with it."""
        for table in self._tables.values():
            table.follow_handle()
        usage = self._exchange_usage(self._usage(at_step))
        for slot in self._slots.values():
            if slot.transfer is None and slot.parameter.grad is not None:
                slot.send()
        workers, steps, late, *counts = usage.wait().tolist()
        users, sparse_users = counts[: len(self._parameters)], counts[len(self._parameters) :]
        for slot in self._slots.values():
            if slot.transfer is None and users[slot.index]:
                slot.send()
        for slot in self._slots.values():
            if slot.receive():
                _set_gradient(slot, sparse=sparse_users[slot.index] == users[slot.index])
        for table in self._tables.values():
            table.note_handle()
        self._in_pass, self._is_averaged = False, True
        self._versions = self._gradient_versions() if late and not at_step else {}
        if steps != workers * self.steps:
            raise refused(
                f"worker {self.store.rank} is at step {self.steps}, but averaged with one at "
                "another. In each step, every worker must call backward() equally often outside "
                "no_sync(). One that runs out of data calls the optimizer's join()."
            )

    def _usage(self, at_step: bool) -> Tensor:
        gradients = [parameter.grad for parameter in self._parameters.values()]
        used = [gradient is not None for gradient in gradients]
        sparse = [gradient is not None and gradient.is_sparse for gradient in gradients]
        return torch.tensor([1, self.steps, at_step, *used, *sparse], device="cpu")

    def _gradient_versions(self) -> dict[str, int]:
        return {key: p.grad._version for key, p in self.trained.items() if p.grad is not None}

    def step(self, closure: Closure | None) -> Any:
        if closure is not None and not self._tables:
            loss = self.optimizer.step(lambda: self._evaluate(closure))
            self._count_step()
            return loss
        with torch.enable_grad():  # type: ignore[no-untyped-call]
            loss = self._evaluate(closure)
        self._send_settings()
        handles = {key: table.handle.grad for key, table in self._tables.items()}
        pushes = self._push_tables([key for key, each in handles.items() if each is not None])
        # The optimizer is not to train the handles.
        for table in self._tables.values():
            table.handle.grad = None
        try:
            self.optimizer.step()
        finally:
            for key, gradient in handles.items():
                self._tables[key].handle.grad = gradient
        self._count_step()
        for push in pushes:
            push.wait()
        return loss

    def _evaluate(self, closure: Closure | None) -> Any:
        """Leaves the gradients averaged. So is the loss, since a line search goes by it."""
        loss = None if closure is None else closure()
        if not self._is_averaged:
            self._average(at_step=True)
        elif self._versions and self._versions != self._gradient_versions():
            raise refused(
                "this worker changed the averaged gradients, as by clipping, but another had no "
                "backward() outside no_sync() in this step, and could not. Call backward() on "
                "every worker, even for an empty batch."
            )
        if loss is None:
            return None
        mean = torch.as_tensor(loss, dtype=torch.float64).detach().to("cpu", copy=True).view(())
        self.store.pushpull(self._loss_key, mean, mean)
        return mean.to(loss) if isinstance(loss, Tensor) else mean.item()

    def _count_step(self) -> None:
        self._is_averaged = False
        self.steps += 1

    def before_zero_grad(self) -> None:
        self._is_averaged = False

    def catch_up(self, steps: int) -> None:
        self.steps = steps

    def state(self) -> Any:
        return self.optimizer.state_dict()

    def restore(self, state: Any) -> None:
        self.optimizer.load_state_dict(state)


def _set_gradient(slot: Slot, sparse: bool) -> None:
    parameter = slot.parameter
    if sparse:
        parameter.grad = slot.buffer.to(parameter).to_sparse(1)
        return
    if parameter.grad is None or parameter.grad.is_sparse:
        parameter.grad = torch.empty_like(parameter)
    as_real(parameter.grad).copy_(slot.buffer)
