"""The gradient of a table's rows, between a backward pass and a step."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvstore._errors import refused


class Rows(NamedTuple):
    ids: Tensor
    gradients: Tensor


class RowGradient:
    """Follows the gradient of the table's handle, which is the norm of the rows' gradient.

    PyTorch knows only the handle. Whatever zeroes, unscales or clips the handle's gradient thereby
    tells by which factor the rows' is to change.
    """

    def __init__(self, key: str, handle: Tensor, no_rows: Rows) -> None:
        self.handle = handle
        self._key = key
        self._no_rows = no_rows
        # The rows of each running backward pass, by its id. A pass of `autograd.grad` accumulates
        # nothing, so its rows stay here until the next step drops them.
        self._arriving: defaultdict[int, list[Rows]] = defaultdict(list)
        self._parts: list[Rows] = []
        self._norm = 0.0

    def arrive(self, rows: Rows) -> None:
        self.follow_handle()
        self._arriving[torch._C._current_graph_task_id()].append(rows)

    def accumulate(self) -> None:
        """Keeps this backward pass's rows, once it has added to the handle's gradient."""
        self._parts += self._arriving.pop(torch._C._current_graph_task_id(), [])
        self.note_handle()

    def note_handle(self) -> None:
        self._norm = 0.0 if self.handle.grad is None else self.handle.grad.item()

    def follow_handle(self) -> None:
        before = self._norm
        self.note_handle()
        if self._norm == 0:
            self._parts.clear()
        elif before == 0:
            self._norm = before
            raise refused(
                f"the gradient of table '{self._key}' was assigned, but only backward() collects "
                "that of its rows. Call backward() in place of autograd.grad()."
            )
        elif self._norm != before:
            factor = self._norm / before
            self._parts = [Rows(ids, gradients * factor) for ids, gradients in self._parts]

    def total(self) -> Rows:
        """All rows so far; an id may repeat. Like a tensor's gradient, they stay until zeroed."""
        self.follow_handle()
        self._arriving.clear()
        if len(self._parts) > 1:
            self._parts = [Rows(*map(torch.cat, zip(*self._parts, strict=True)))]
        return self._parts[0] if self._parts else self._no_rows


class TieToHandle(torch.autograd.Function):
    """Makes pulled rows depend on their table's handle."""

    @staticmethod
    def forward(
        ctx: Any, handle: Tensor, rows: Tensor, ids: Tensor, padding: int | None, owner: RowGradient
    ) -> Tensor:
        ctx.lookup = ids, padding, owner
        return rows

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        ids, padding, owner = ctx.lookup
        gradients = outer[0].detach().contiguous()
        if padding is not None:
            named = ids != ids[padding]
            ids, gradients = ids[named], gradients[named]
        owner.arrive(Rows(ids, gradients))
        norm = torch.linalg.vector_norm(gradients).to(owner.handle).view_as(owner.handle)
        return norm, None, None, None, None
