"""`Table`, which gives a store's calls on rows the name of one table."""

from typing import TYPE_CHECKING, Any, Literal, overload

from kvstore._arrays import Array, Ids, Layout
from kvstore._future import Future

if TYPE_CHECKING:
    from kvstore._store import KVStore


class Table:
    """An embedding table, from `KVStore.table`, with a row for any 64-bit id.

    Ids are int32 or int64 of any shape, or a list; they may repeat or be none. The other array has
    one more axis, of `dim` elements. `name` is its key in the store's own calls, such as `skip`.
    """

    def __init__(self, store: "KVStore", name: str, layout: Layout) -> None:
        """For the library's use."""
        self._store = store
        self._name = name
        self._layout = layout

    def __repr__(self) -> str:
        return f"<kvstore.Table {self.name!r} of {self.dtype}[{self.dim}]>"

    @property
    def name(self) -> str:
        """The table's key."""
        return self._name

    @property
    def dim(self) -> int:
        """The elements in a row."""
        return self._layout.shape[1]

    @property
    def dtype(self) -> str:
        """Such as "float32"."""
        return self._layout.dtype

    @overload
    def pull(
        self, ids: Ids, out: Array | None = None, *, priority: int = 0, async_op: Literal[True]
    ) -> Future: ...
    @overload
    def pull(
        self, ids: Ids, out: Array | None = None, *, priority: int = 0, async_op: bool = False
    ) -> Any: ...
    def pull(
        self, ids: Ids, out: Array | None = None, *, priority: int = 0, async_op: bool = False
    ) -> Any:
        """Reads a row for each id, as `KVStore.pull` reads a key.

        It makes no rows: an id without one reads as its first value.
        """
        return self._store.pull_rows(self._name, ids, out, priority=priority, async_op=async_op)

    def push(
        self, ids: Ids, gradients: Array, *, priority: int = 0, async_op: bool = False
    ) -> Future:
        """Sums the gradients of each id and updates those rows alone, as `KVStore.push` a key."""
        return self._store.push_rows(
            self._name, ids, gradients, priority=priority, async_op=async_op
        )

    def count_rows(self) -> int:
        """How many rows the table holds after this worker's earlier pushes."""
        return self._store._native.count_rows(self._name)
