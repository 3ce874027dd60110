"""Steps in which the servers run the optimizer, and the workers pull its results."""

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from kvstore import Error, KVStore
from kvstore._errors import invalid, refused
from kvstore.torch._model import Model
from kvstore.torch._settings import STEP_ON_WORKERS
from kvstore.torch._tensors import as_real
from kvstore.torch._trainer import Closure, Slot, Trainer, has_rounds

# A push cannot be taken back, so the first steps only watch: they count a step's backward passes,
# and find out whether the script changes gradients or weights. The very first is often shorter.
_STEPS_WATCHED = 2


class _SeenGradient(NamedTuple):
    """A gradient as backward left it."""

    gradient: Tensor
    version: int
    was_sent: bool
    # The norm shows changes that keep the version: those through `.data`, and a GradScaler's.
    norm: Tensor | None


class OnServers(Trainer):
    step_on = "servers"

    def __init__(self, store: KVStore, optimizer: optim.Optimizer, model: Model, name: str) -> None:
        super().__init__(store, optimizer, model, name)
        if any(state and state.get("step", 1) for state in optimizer.state.values()):
            raise invalid(
                "the optimizer has state already, which the servers would not get. Wrap a new one, "
                f"and resume with its load(); or pass {STEP_ON_WORKERS}."
            )
        # Between steps, a slot's buffer holds the servers' weights.
        self._slots: dict[str, Slot] = {}
        self._weight_versions: dict[str, int] = {}
        self._keys_of_every_step: list[str] = []
        self._steps_here = 0
        self._passes_per_step = 0
        # These three describe the present step.
        self._passes: collections.Counter[str] = collections.Counter()
        self._seen_gradients: dict[str, _SeenGradient] = {}
        self._has_sent = False

    def start(self) -> None:
        self._init_keys({self._usage_key: self._usage()}, mean=False)
        self._keys_of_every_step = [self._usage_key, *self.trained]
        keys = self._keys_of_every_step if self.store.restarted else [self._usage_key]
        self.steps = self.store.resume(keys).steps

    def updates_on_servers(self, key: str) -> bool:
        return True

    def _add(self, parameters: dict[str, Tensor]) -> None:
        for key, parameter in parameters.items():
            if key not in self._table_modules:
                self._slots[key] = Slot(self.store, key, parameter, self._indices[key])
                self._note_weights(self._slots[key])

    def _on_gradient(self, key: str, gradient: Tensor) -> None:
        slot = self._slots.get(key)
        if slot is not None and slot.transfer is not None:
            raise refused(
                f"'{key}' got a gradient after its last was sent: the first steps had "
                f"{self._passes_per_step} backward pass(es), and this has more, or a step() was "
                "left out. Run all passes but a step's last under `with optimizer.no_sync():`, or "
                f"pass {STEP_ON_WORKERS}."
            )
        was_sent = False
        if self.syncs:
            self._passes[key] += 1
            if slot is not None and self._is_last_pass(key):
                self._send(slot)
                was_sent = True
        watched = was_sent or self._steps_here < _STEPS_WATCHED
        norm = _norm_of(gradient) if watched else None
        self._seen_gradients[key] = _SeenGradient(gradient, gradient._version, was_sent, norm)

    def _is_last_pass(self, key: str) -> bool:
        return self._steps_here >= _STEPS_WATCHED and self._passes[key] == self._passes_per_step

    def _send(self, slot: Slot) -> None:
        self._check_weights(slot, by_value=self._steps_here <= _STEPS_WATCHED)
        if not self._has_sent:
            self._send_settings()
            self._has_sent = True
        slot.send()

    def step(self, closure: Closure | None) -> Any:
        def step(_: optim.Optimizer, closure: Closure | None) -> Any:
            with torch.enable_grad():  # type: ignore[no-untyped-call]
                loss = None if closure is None else closure()
            self._step()
            return loss

        # As the optimizer's own step would, this runs its hooks and shows in a profile.
        return optim.Optimizer.profile_hook_step(step)(self.optimizer, closure)

    def _step(self) -> None:
        self._check_gradients()
        self._check_settings()
        usage = self._exchange_usage(self._usage())
        for slot in self._slots.values():
            if slot.transfer is None and slot.parameter.grad is not None:
                self._send(slot)

        used = {key for key, parameter in self.trained.items() if parameter.grad is not None}
        if len(used) < len(self.trained) and has_rounds(self.store):
            users = usage.wait().tolist()
            used |= {key for key in self.trained if users[self._indices[key]]}
        pushes = self._push_tables([key for key in self._tables if key in used])
        for key, slot in self._slots.items():
            if slot.transfer is None and key in used:
                self._send(slot)
        if unused := [key for key in self._slots if key not in used]:
            pushes.append(self.store.skip(unused))
        if not has_rounds(self.store):
            for slot in map(self._slots.__getitem__, unused):
                self._check_weights(slot, by_value=False)
                slot.transfer = self.store.pull(slot.key, slot.buffer, async_op=True)

        self._finish_step()
        # These waits come last, since the step has been taken even if a full table raises.
        for push in [usage, *pushes]:
            push.wait()

    def _finish_step(self) -> None:
        for key, slot in self._slots.items():
            if slot.receive():
                as_real(slot.parameter).copy_(slot.buffer)
                self._weight_versions[key] = slot.parameter._version
        self._passes_per_step = max([self._passes_per_step, *self._passes.values()])
        self._passes.clear()
        self._seen_gradients.clear()
        self._has_sent = False
        self._steps_here += 1
        self.steps += 1

    def _usage(self) -> Tensor:
        used = [parameter.grad is not None for parameter in self._parameters.values()]
        return torch.tensor(used, dtype=torch.int64, device="cpu")

    def _check_gradients(self) -> None:
        for key, (seen, version, was_sent, norm) in self._seen_gradients.items():
            gradient = self.trained[key].grad
            if gradient is None and not was_sent:
                continue
            changed = gradient is not seen or seen._version != version
            if changed or (norm is not None and not _same(norm, _norm_of(seen))):
                raise refused(
                    f"the gradient of '{key}' changed between backward() and step(), as by "
                    "clipping or a GradScaler. The servers take gradients as backward() leaves "
                    f"them. Pass {STEP_ON_WORKERS}."
                )
            slot = self._slots.get(key)
            if slot and slot.transfer and slot.parameter._version != self._weight_versions[key]:
                raise _weights_changed(key)

    def _check_settings(self) -> None:
        if not self._has_sent:
            self._send_settings()
        elif any(self._settings(i) != group.settings for i, group in self._server_groups.items()):
            raise refused(
                "the optimizer's options, such as lr, changed between backward() and step(), but "
                "the gradients left with the old ones. Change them before backward() or after "
                "step()."
            )

    def _check_weights(self, slot: Slot, by_value: bool) -> None:
        version = slot.parameter._version
        if by_value or version != self._weight_versions[slot.key]:
            if not _same(as_real(slot.parameter).to(slot.buffer), slot.buffer):
                raise _weights_changed(slot.key)
            self._weight_versions[slot.key] = version

    def _note_weights(self, slot: Slot) -> None:
        slot.buffer.copy_(as_real(slot.parameter))
        self._weight_versions[slot.key] = slot.parameter._version

    def _check_nothing_sent(self) -> None:
        if any(slot.transfer is not None for slot in self._slots.values()):
            raise refused(
                "the last backward() has sent its gradients, and the servers will apply them. Call "
                "step() after it. For gradients that may be dropped, run backward() under "
                f"`with optimizer.no_sync():`, or pass {STEP_ON_WORKERS}."
            )

    def before_zero_grad(self) -> None:
        self._check_nothing_sent()
        self._seen_gradients.clear()

    def before_sync_point(self) -> None:
        self._check_nothing_sent()
        for slot in self._slots.values():
            self._check_weights(slot, by_value=True)

    def after_pull(self) -> None:
        for slot in self._slots.values():
            self._note_weights(slot)

    def catch_up(self, steps: int) -> None:
        # A replacement learns its step from the number of its rank's pushes and skips.
        for _ in range(steps - self.steps):
            self.store.skip(self._keys_of_every_step)
        self.steps = steps

    def state(self) -> Any:
        groups = self.optimizer.param_groups
        return [{**group, "params": self.keys_of(group)} for group in groups]

    def restore(self, state: Any) -> None:
        if [group["params"] for group in state] != [group["params"] for group in self.state()]:
            raise refused(
                "the checkpoint has other parameter groups than the optimizer. Make the same ones, "
                "with add_param_group too, before load()."
            )
        for group, saved in zip(self.optimizer.param_groups, state, strict=True):
            group.update(saved, params=group["params"])


def _weights_changed(key: str) -> Error:
    return refused(
        f"'{key}' was changed outside the optimizer, and the servers' weights would overwrite "
        "that. Set first weights before wrapping the optimizer, and leave out of it those that you "
        f"update yourself; or pass {STEP_ON_WORKERS}."
    )


def _norm_of(gradient: Tensor) -> Tensor:
    values = as_real(gradient.coalesce().values() if gradient.is_sparse else gradient)
    dtype = torch.promote_types(values.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(values, dtype=dtype)
    return norm


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or torch.allclose(one, other, 0, 0, equal_nan=True)
