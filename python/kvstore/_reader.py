"""`connect` and `Reader`, which convert a user's arguments and pass them to the extension."""

import os
import weakref
from typing import Any, Literal, NamedTuple, NoReturn, overload

from kvstore import _core
from kvstore._arrays import Array, Ids, Layout
from kvstore._core import name_of, targets
from kvstore._errors import Error, ErrorCode, refused
from kvstore._future import Callbacks, Future
from kvstore._values import Config, Key, Path, plain_options


class KeyInfo(NamedTuple):
    """A key that a `Reader` can pull."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    """A table's is (0, dim)."""
    whole: bool
    """Whether it is one block, being small or unsplit, and so is read atomically."""
    table: bool


def connect(job_file: Path, *, config: Config | None = None) -> "Reader":
    """Connects to the job that `kvlaunch --job-file` has described, once that has started.

    `config` overrides the file's variables.
    """
    return Reader(_core.Reader(os.fsencode(job_file), plain_options(config)))


class Reader:
    """A client, from `connect`, that only reads a running job's keys. Thread-safe.

    It has no rank, nothing waits for it, and it may come, go or die. A read sees every update that
    was acknowledged before it began. When the job ends, calls raise `ErrorCode.UNAVAILABLE`.

    As a context manager it calls `close`.
    """

    def __init__(self, native: _core.Reader) -> None:
        """For the library's use."""
        self._native = native
        self._layouts: dict[str, Layout] = {}
        self._callbacks = Callbacks()
        self._close = weakref.finalize(self, _close, native, self._callbacks, os.getpid())

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise refused(
            "a reader cannot be copied or sent to another process. Call kvstore.connect there."
        )

    def keys(self) -> list[KeyInfo]:
        """The job's keys and tables, in the order of their names."""
        keys = list(map(KeyInfo._make, self._native.keys()))
        self._layouts.update({key.name: Layout(key.shape, key.dtype) for key in keys})
        return keys

    @overload
    def pull(self, key: Key, out: Array | None = None, *, async_op: Literal[True]) -> Future: ...
    @overload
    def pull(self, key: Key, out: Array | None = None, *, async_op: bool = False) -> Any: ...
    def pull(self, key: Key, out: Array | None = None, *, async_op: bool = False) -> Any:
        """As `KVStore.pull`. The blocks of a split key may be of different updates."""
        name = name_of(key)
        if out is None:
            out = self._layout(name).empty()
        transfer = self._native.pull(name, targets([out]), not async_op)
        return Future(transfer, out, self) if async_op else out

    @overload
    def pull_rows(
        self, key: Key, ids: Ids, out: Array | None = None, *, async_op: Literal[True]
    ) -> Future: ...
    @overload
    def pull_rows(
        self, key: Key, ids: Ids, out: Array | None = None, *, async_op: bool = False
    ) -> Any: ...
    def pull_rows(
        self, key: Key, ids: Ids, out: Array | None = None, *, async_op: bool = False
    ) -> Any:
        """As `Table.pull`. Each row is read atomically."""
        name, rows = name_of(key), _core.ids([ids])
        if out is None:
            ((shape, _),) = rows.layouts()
            out = self._layout(name).rows(shape).empty()
        transfer = self._native.pull_rows(name, rows, targets([out]), not async_op)
        return Future(transfer, out, self) if async_op else out

    def pull_whole(self, key: Key, out: Array) -> int:
        """Reads a key that is whole, and returns its version: the number of its updates."""
        return self._native.pull_whole(name_of(key), targets([out]))

    def pull_newer(self, key: Key, out: Array, version: int, timeout: float) -> int | None:
        """Like `pull_whole`, but first waits for a version above `version`.

        If none has come after `timeout` seconds, returns None and leaves `out` as it is.
        """
        return self._native.pull_newer(name_of(key), targets([out]), version, timeout)

    def close(self) -> None:
        """Disconnects, and fails the pulls that are unfinished. A second call does nothing."""
        self._close()

    def _layout(self, name: str) -> Layout:
        if name not in self._layouts:
            self.keys()
        if name not in self._layouts:
            raise Error(
                ErrorCode.NOT_FOUND, f"the job has no key '{name}'. Reader.keys lists those it has."
            )
        return self._layouts[name]


def _close(native: _core.Reader, callbacks: Callbacks, pid: int) -> None:
    if os.getpid() == pid:
        native.close()
        callbacks.drain()
