"""Modules whose rows are in a store's tables."""

import dataclasses
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from kvstore import KVStore, Reader
from kvstore._errors import invalid, refused
from kvstore._values import check_choice
from kvstore.torch._row_gradient import RowGradient, TieToHandle
from kvstore.torch._tensors import name_of

_TABLE_OPTIONS = (
    *("init", "scale", "seed"),
    *("admit_after", "max_age", "max_bytes", "when_full", "partitions"),
)
# This is above every parameter's priority, since a forward pass waits for the rows.
ROWS_PRIORITY = 1


@dataclasses.dataclass
class Binding:
    """Where a module's rows are."""

    source: KVStore | Reader
    key: str
    dtype: torch.dtype
    # None unless an optimizer trains the table.
    gradient: RowGradient | None = None


class Lookup(NamedTuple):
    """A batch's distinct rows, and its ids as indices into them."""

    rows: Tensor
    indices: Tensor
    padding: int | None


class TableModule(nn.Module):
    def __init__(
        self, embedding_dim: int, padding_idx: int | None, table_options: dict[str, Any]
    ) -> None:
        super().__init__()
        for name in table_options:
            check_choice("an option of a table", name, _TABLE_OPTIONS)
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        # The handle has two axes, since some optimizers take only matrices.
        self.handle = nn.Parameter(torch.zeros(1, 1))
        self._table_options = table_options
        self._binding: Binding | None = None

    def extra_repr(self) -> str:
        options = {"padding_idx": self.padding_idx, **self._table_options}
        shown = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        return ", ".join([str(self.embedding_dim), *shown])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_binding": None}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:
            warnings.warn(
                "a state_dict does not hold the rows of kvstore's tables. "
                "Keep them with DistributedOptimizer.save.",
                stacklevel=1,
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]

    def _create(self, store: KVStore, key: str) -> Binding:
        dtype = torch.promote_types(self.handle.dtype, torch.float32)
        first_values: dict[str, Any] = {
            "init": "normal",
            "scale": 1.0,
            "seed": zlib.crc32(key.encode()),
        }
        options = first_values | self._table_options
        store.table(key, self.embedding_dim, dtype=name_of(dtype), **options)
        self._binding = Binding(store, key, dtype)
        return self._binding

    def _bound(self) -> Binding:
        if self._binding is None:
            raise refused(
                f"{self} has no table, as it is new or a copy. Give its model to "
                "DistributedOptimizer or load_weights first."
            )
        return self._binding

    def _tie(self, rows: Tensor, ids: Tensor, indices: Tensor) -> Lookup:
        padding = None
        if self.padding_idx is not None and len(found := torch.nonzero(ids == self.padding_idx)):
            padding = int(found)
            rows[padding] = 0
        gradient = self._bound().gradient
        if gradient is not None and self.training:
            rows = TieToHandle.apply(self.handle, rows, ids, padding, gradient)  # type: ignore[no-untyped-call]
        return Lookup(rows.to(self.handle.device, self.handle.dtype), indices, padding)

    def _gather(self, lookup: Lookup, /, *arguments: Any) -> Tensor:
        raise NotImplementedError


class Embedding(TableModule):
    """Like `torch.nn.Embedding`, with a row for any 64-bit id, in a table on the servers.

    `DistributedOptimizer` makes the table, named after the module's place in its model, and pushes
    the rows' gradients at `step`. Under `eval()` the module only reads.

    Args:
        embedding_dim: The elements in a row.
        padding_idx: An id that reads as zeros, and is not trained.
        table_options: Those of `KVStore.table`, from `init` to `partitions`. By default a first
            value is standard normal, with a seed that follows from the table's name.

    Attributes:
        handle: The only parameter, which stands for the rows: in a parameter group, and for
            `requires_grad_`, `zero_grad` and `to`. Its gradient is the norm of the rows' gradient,
            and scaling the one scales the other.
    """

    def __init__(
        self, embedding_dim: int, *, padding_idx: int | None = None, **table_options: Any
    ) -> None:
        super().__init__(embedding_dim, padding_idx, table_options)

    def forward(self, input: Tensor) -> Tensor:
        """Returns a row for each of the ids, which are int32 or int64 of any shape."""
        return self._gather(_look_up([self], [input])[0])

    def _gather(self, lookup: Lookup, /, *arguments: Any) -> Tensor:
        if arguments:
            raise invalid(f"{self} takes only ids. For offsets and weights, use an EmbeddingBag.")
        return nn.functional.embedding(lookup.indices, lookup.rows, lookup.padding)


class EmbeddingBag(TableModule):
    """Like `torch.nn.EmbeddingBag`, with its rows in a table. See `Embedding`."""

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **table_options: Any,
    ) -> None:
        super().__init__(embedding_dim, padding_idx, table_options)
        self.mode = check_choice("mode", mode, ("sum", "mean", "max"))
        self.include_last_offset = include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Returns a row for each bag: a row of `input`, or the ids from one offset to the next."""
        return self._gather(_look_up([self], [input])[0], offsets, per_sample_weights)

    def _gather(self, lookup: Lookup, /, *arguments: Any) -> Tensor:
        offsets, per_sample_weights, *_ = (*arguments, None, None)
        return nn.functional.embedding_bag(
            lookup.indices,
            lookup.rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=lookup.padding,
        )


class EmbeddingCollection(nn.ModuleDict):
    """`Embedding` and `EmbeddingBag` modules by name, which are read in one round trip.

    Features share a table if they are given the same module.
    """

    def forward(self, inputs: Mapping[str, Tensor | Sequence[Tensor | None]]) -> dict[str, Tensor]:
        """Calls the named modules, each with its ids or a tuple such as (ids, offsets)."""
        tables = [self._table(name) for name in inputs]
        calls = [[each] if isinstance(each, Tensor) else each for each in inputs.values()]
        lookups = _look_up(tables, [call[0] for call in calls])
        return {
            name: table._gather(lookup, *call[1:])
            for name, table, lookup, call in zip(inputs, tables, lookups, calls, strict=True)
        }

    def _table(self, name: str) -> TableModule:
        table = self._modules.get(name)
        if not isinstance(table, TableModule):
            raise invalid(
                f"'{name}' is no Embedding or EmbeddingBag of kvstore.torch in this collection, "
                f"which holds: {', '.join(self)}."
            )
        return table


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _look_up(tables: Sequence[TableModule], inputs: Sequence[object]) -> list[Lookup]:
    bindings = [table._bound() for table in tables]
    distinct = [_distinct(b.key, each) for b, each in zip(bindings, inputs, strict=True)]
    ids = [each.cpu() for each, _ in distinct]
    rows = [
        torch.empty(len(each), table.embedding_dim, dtype=binding.dtype)
        for table, binding, each in zip(tables, bindings, ids, strict=True)
    ]
    _pull(bindings, ids, rows)
    return [table._tie(rows[i], ids[i], distinct[i][1]) for i, table in enumerate(tables)]


def _distinct(key: str, ids: object) -> tuple[Tensor, Tensor]:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        found = ids.dtype if isinstance(ids, Tensor) else f"a {type(ids).__name__}"
        raise invalid(f"the ids for table '{key}' are {found}. Pass a tensor of int32 or int64.")
    distinct, indices = torch.unique(ids.long(), return_inverse=True)
    return distinct, indices


def _pull(bindings: list[Binding], ids: list[Tensor], rows: list[Tensor]) -> None:
    store = bindings[0].source if bindings else None
    if isinstance(store, KVStore) and all(each.source is store for each in bindings):
        store.pull_rows([each.key for each in bindings], ids, rows, priority=ROWS_PRIORITY)
        return
    pulls = [
        b.source.pull_rows(b.key, ids[i], rows[i], async_op=True) for i, b in enumerate(bindings)
    ]
    for pull in pulls:
        pull.wait()
