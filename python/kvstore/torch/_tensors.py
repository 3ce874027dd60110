"""Moves tensors of any type and layout to and from the dense arrays that a store takes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvstore import KVStore

_STORED_TYPES = frozenset(
    (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64)
)
_BATCH_BYTES = 16 << 20


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_real(tensor: Tensor) -> Tensor:
    """A detached view, in which a complex number is two real ones, as it is in torch.optim."""
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def stored_form(tensor: Tensor) -> Tensor:
    """The value of the tensor's key. It shares the tensor's memory if it can."""
    real = as_real(tensor)
    return real.to(_stored_type(real)).contiguous()


def pull_into(store: KVStore, tensors: dict[str, Tensor]) -> None:
    for batch in in_batches(tensors):
        stored = [torch.empty(real.shape, dtype=_stored_type(real)) for real in batch.values()]
        for real, value in zip(batch.values(), store.pull(list(batch), stored), strict=True):
            real.copy_(value)


def in_batches(tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Real views of the tensors, in groups to pull together without holding a second model."""
    batch: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors.items():
        batch[key] = real = as_real(tensor)
        size += real.nbytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _stored_type(real: Tensor) -> torch.dtype:
    if real.dtype in _STORED_TYPES:
        return real.dtype
    if real.is_floating_point():
        return torch.float32
    return torch.int32 if real.element_size() < 4 else torch.int64


def new_buffer(store: KVStore, like: Tensor) -> Tensor:
    """A buffer for the gradients of `like`, which servers on this host can read in place."""
    real = as_real(like)
    if real.device.type != "cpu":
        return real.new_empty(real.shape)
    # NumPy has no bfloat16.
    dtype = "float16" if real.element_size() == 2 else name_of(real.dtype)
    memory = torch.from_numpy(store.allocate([max(real.numel(), 1)], dtype))
    return memory.view(real.dtype)[: real.numel()].view(real.shape)
