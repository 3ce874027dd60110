"""`create`, `run_service_role` and `KVStore`, which convert arguments for the extension."""

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, SupportsIndex, TypeAlias, overload

from numpy.typing import DTypeLike

from kvstore import _arrays, _core
from kvstore._arrays import Array, Arrays, Ids, Layout, NumPyArray, empty_arrays
from kvstore._core import name_of, sources, targets
from kvstore._errors import Error, ErrorCode, invalid, refused
from kvstore._future import Callbacks, Future
from kvstore._lifetime import StoreLifetime
from kvstore._table import Table
from kvstore._updater import Updater, make_registry
from kvstore._values import (
    Config,
    Key,
    Keys,
    Option,
    Path,
    check_range,
    member_named,
    plain_options,
)

Reduction: TypeAlias = Literal["sum", "min", "max", "mean"]


class ResumePoint(NamedTuple):
    """How far a worker's rank has got. See `KVStore.resume`."""

    steps: int
    collective_calls: int
    """The job's finished collective calls. `join` and `save_every` do not count."""


class LoadResult(bytes):
    """A checkpoint's blob, which also tells the keys that only one side had."""

    missing_keys: Sequence[str] = ()
    """This worker has made them, and the checkpoint lacks them. They keep their values."""
    unexpected_keys: Sequence[str] = ()
    """The checkpoint has them, and this worker has not made them so far."""


def create(
    type: str = "local",
    *,
    updaters: Mapping[str, Updater] | None = None,
    plugins: Sequence[Path] = (),
    config: Config | None = None,
) -> "KVStore":
    """Opens a store. The distributed types block until the whole job has started.

    Args:
        type: "local" keeps the keys in this process, and "device" on its GPUs. "dist_sync" and
            "dist_device_sync" update a key once a round, with the sum of one push from each worker.
            "dist_async" applies each push as it arrives, and "dist_ssp" also makes a pull wait for
            workers that are more than KVSTORE_STALENESS pushes behind.
        updaters: Optimizers of your own, by name, for a store that runs them in this process.
        plugins: Shared libraries with more of them.
        config: Variables by name, such as {"KVSTORE_TIMEOUT": 30}, to override the environment.
    """
    registry = make_registry(updaters, plugins)
    return KVStore(_core.Store(type, registry, plain_options(config), _core.Cancellation()))


def run_service_role(
    *,
    updaters: Mapping[str, Updater] | None = None,
    plugins: Sequence[Path] = (),
    config: Config | None = None,
) -> bool:
    """If DMLC_ROLE is "scheduler" or "server", plays that role until the job ends and returns True.

    Otherwise returns False at once. Raises `Error` if the job fails. The arguments are `create`'s.
    """
    return _core.run_service_role(make_registry(updaters, plugins), plain_options(config))


class KVStore:
    """A worker's handle to the store, from `create`. Thread-safe.

    A key is a str, or an int for its decimal spelling. Calls on one key take effect in order. An
    array is NumPy's, or any other with `__dlpack__`, on the CPU or a GPU. Calls take a key and an
    array, or a list of each; `push`, `pull` and `pushpull` also take one key with a list of arrays,
    one for each GPU, which count as one push.

    A bad call raises `Error` at once and changes nothing. When the job fails, every pending future
    fails, and every later call raises the same `Error`.

    As a context manager it calls `close`, or `abort` if an exception ends the block.
    """

    def __init__(self, native: _core.Store) -> None:
        """For the library's use."""
        self._native = native
        self._identity = native.identity()
        self._layouts = _Layouts()
        self._callbacks = Callbacks()
        self._lifetime = StoreLifetime(native, self._callbacks)
        weakref.finalize(self, self._lifetime.leave_implicitly)

    def __enter__(self) -> "KVStore":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._lifetime.leave(error)

    def __repr__(self) -> str:
        return f"<kvstore.KVStore {self.type}, worker {self.rank} of {self.num_workers}>"

    def __reduce__(self) -> NoReturn:
        raise refused(
            "a store cannot be copied or sent to another process. Call kvstore.connect there."
        )

    @property
    def type(self) -> str:
        """As given to `create`."""
        return self._identity[0]

    @property
    def rank(self) -> int:
        """This worker's number, from 0."""
        return self._identity[1]

    @property
    def num_workers(self) -> int:
        """How many ranks the job has."""
        return self._identity[2]

    @property
    def restarted(self) -> bool:
        """Whether this worker has taken the rank of one that died. See `resume`."""
        return self._identity[3]

    @property
    def num_servers(self) -> int:
        """Changes as servers come and go."""
        return self._native.num_servers()

    def set_optimizer(self, name: str, /, *, key: Keys | None = None, **options: Option) -> None:
        """Sets how this worker's later pushes are applied, as in `set_optimizer("sgd", lr=0.1)`.

        It holds for `key`, before or after its `init`, or else for every key without an optimizer
        of its own. Options left out take their defaults, and a key keeps its optimizer's state
        unless the name changes. `mean=True` divides a round's sum by its contributors. With no
        optimizer, a round's sum replaces the value, and stores without rounds refuse pushes.
        """
        self._native.set_optimizer(_some_keys(key), name, plain_options(options))

    def set_learning_rate(self, lr: float, *, key: Keys | None = None) -> None:
        """Changes `lr` for later pushes, without waiting for the servers.

        It changes every optimizer that has one, or else gives `key` an optimizer of its own.
        """
        self._native.set_learning_rate(_some_keys(key), float(lr))

    def set_compression(self, codec: str, /, *, key: Keys | None = None, **options: Option) -> None:
        """Compresses this worker's later pushes of float32 keys, or of `key`. Pulls stay exact.

        `codec` is "none", "float16", "bfloat16", or "2bit" with `threshold=0.5`.
        """
        self._native.set_compression(_some_keys(key), codec, plain_options(options))

    def init(self, key: Keys, value: Arrays, *, unsplit: bool = False) -> None:
        """Creates `key` from rank 0's value, unless it exists, and blocks until it does.

        Each worker calls this before it uses the key, with the same shape and type. `value` is left
        as it is: `pull` to start from rank 0's. An `unsplit` key stays in one block on one server,
        so that it is updated and read atomically.
        """
        keys, values = _core.Keys(key), sources(value)
        self._native.init(keys, values, bool(unsplit))
        self._layouts.update(zip(keys.names(), map(Layout._make, values.layouts()), strict=True))

    def table(
        self,
        key: Key,
        /,
        dim: int,
        *,
        dtype: DTypeLike = "float32",
        init: Literal["zeros", "uniform", "normal"] = "zeros",
        scale: float = 0.01,
        seed: int = 0,
        admit_after: int = 1,
        max_age: int = 0,
        max_bytes: int = 0,
        when_full: Literal["refuse", "evict"] = "refuse",
        partitions: int = 0,
        optimizer: str | None = None,
        **options: Option,
    ) -> Table:
        """Creates an empty table, unless it exists. Each worker gives the same arguments.

        Args:
            dim: The elements in a row.
            dtype: Not a half type.
            init: A row's first value: zeros, uniform within `scale`, or normal with that deviation.
                Only these, `seed` and the id decide it, so give each table its own seed.
            admit_after: A row is made by the push that is this many to name its id.
            max_age: Unless 0, a row expires when this many updates in a row have not named it.
            max_bytes: Unless 0, limits the memory of one copy of the table.
            when_full: Whether a push of new ids then fails, or evicts the longest unpushed rows.
            partitions: The pieces in which servers share it out; by default 8 for each server.
            optimizer: With `options`, as for `set_optimizer`; by default the store's.
        """
        name = name_of(key)
        layout = Layout((0, check_range("dim", dim, 1, 63)), _arrays.dtype_name(dtype))
        table = _core.TableOptions()
        table.dim = layout.shape[1]
        table.dtype = layout.dtype
        table.init = member_named("init", init, _core.RowInit)
        table.scale = float(scale)
        table.seed = check_range("seed", seed, 0, 64)
        table.admit_after = check_range("admit_after", admit_after, 1, 31)
        table.max_age = check_range("max_age", max_age, 0, 63)
        table.max_bytes = check_range("max_bytes", max_bytes, 0, 64)
        table.when_full = member_named("when_full", when_full, _core.WhenFull)
        table.partitions = check_range("partitions", partitions, 0, 31)
        if optimizer is not None:
            self._native.set_optimizer(_core.Keys(name), optimizer, plain_options(options))
        elif options:
            raise invalid(
                f"a table has no option '{next(iter(options))}'. "
                "If it is an optimizer's, name that too, as in optimizer='sgd'."
            )
        self._native.init_table(name, table)
        self._layouts[name] = layout
        return Table(self, name, layout)

    def allocate(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> NumPyArray:
        """Like `numpy.empty`, for a gradient that servers on this host read in place.

        Push it with `pushpull` or `async_op=True`. A forked child shares its memory.
        """
        name = _arrays.dtype_name(dtype)
        element = _arrays.numpy_dtype(name)
        extents = [shape] if isinstance(shape, SupportsIndex) else shape
        return self._native.allocate(extents, name).view(element)

    def push(
        self, key: Keys, gradient: Arrays, *, priority: int = 0, async_op: bool = False
    ) -> Future:
        """Contributes to the key's next round, and returns at once.

        The future resolves when the update has been applied; you need not keep it. `gradient` is
        copied, or with `async_op=True` used in place, and then must not change until you have
        waited. Higher priorities are sent first.
        """
        transfer = self._native.push(_core.Keys(key), sources(gradient), priority, bool(async_op))
        return Future(transfer, None, self)

    @overload
    def pull(
        self, key: Keys, out: Arrays | None = None, *, priority: int = 0, async_op: Literal[True]
    ) -> Future: ...
    @overload
    def pull(
        self, key: Keys, out: Arrays | None = None, *, priority: int = 0, async_op: bool = False
    ) -> Any: ...
    def pull(
        self, key: Keys, out: Arrays | None = None, *, priority: int = 0, async_op: bool = False
    ) -> Any:
        """Reads the key, with this worker's earlier pushes applied, and returns `out`.

        `out` must be contiguous and writable, and is by default a new NumPy array for each key.
        With `async_op=True` it returns a future at once: leave `out` alone until you have waited.
        """
        keys = _core.Keys(key)
        if out is None:
            outs = empty_arrays([self._layouts[name] for name in keys.names()])
            out = outs[0] if keys.is_bare else outs
        transfer = self._native.pull(keys, targets(out), priority, not async_op)
        return Future(transfer, out, self) if async_op else out

    @overload
    def pushpull(
        self,
        key: Keys,
        gradient: Arrays,
        out: Arrays,
        *,
        priority: int = 0,
        async_op: Literal[True],
    ) -> Future: ...
    @overload
    def pushpull(
        self, key: Keys, gradient: Arrays, out: Arrays, *, priority: int = 0, async_op: bool = False
    ) -> Any: ...
    def pushpull(
        self, key: Keys, gradient: Arrays, out: Arrays, *, priority: int = 0, async_op: bool = False
    ) -> Any:
        """`push`, then `pull`, in one round trip and with no copy. `out` may be `gradient`."""
        keys = _core.Keys(key)
        if out is gradient:
            inputs = outputs = targets(out)
        else:
            inputs, outputs = sources(gradient), targets(out)
        transfer = self._native.pushpull(keys, inputs, outputs, priority, not async_op)
        return Future(transfer, out, self) if async_op else out

    def push_rows(
        self,
        key: Keys,
        ids: Ids | Sequence[Ids],
        gradients: Arrays,
        *,
        priority: int = 0,
        async_op: bool = False,
    ) -> Future:
        """`Table.push` by name: for several tables together, or rows of a key with two axes."""
        keys = _core.Keys(key)
        transfer = self._native.push_rows(
            keys, _ids_for(keys, ids), sources(gradients), priority, bool(async_op)
        )
        return Future(transfer, None, self)

    @overload
    def pull_rows(
        self,
        key: Keys,
        ids: Ids | Sequence[Ids],
        out: Arrays | None = None,
        *,
        priority: int = 0,
        async_op: Literal[True],
    ) -> Future: ...
    @overload
    def pull_rows(
        self,
        key: Keys,
        ids: Ids | Sequence[Ids],
        out: Arrays | None = None,
        *,
        priority: int = 0,
        async_op: bool = False,
    ) -> Any: ...
    def pull_rows(
        self,
        key: Keys,
        ids: Ids | Sequence[Ids],
        out: Arrays | None = None,
        *,
        priority: int = 0,
        async_op: bool = False,
    ) -> Any:
        """`Table.pull` by name: for several tables together, or rows of a key with two axes."""
        keys = _core.Keys(key)
        rows = _ids_for(keys, ids)
        if out is None:
            tables = [self._layouts[name] for name in keys.names()]
            pairs = zip(tables, rows.layouts(), strict=False)
            outs = empty_arrays(
                [(shape + each.shape[-1:], each.dtype) for each, (shape, _) in pairs]
            )
            out = outs[0] if keys.is_bare else outs
        transfer = self._native.pull_rows(keys, rows, targets(out), priority, not async_op)
        return Future(transfer, out, self) if async_op else out

    def skip(self, key: Keys) -> Future:
        """Takes part in the key's next round without contributing, and returns at once.

        A round that every worker skips changes nothing, whereas zeros would apply momentum.
        """
        return Future(self._native.skip(_core.Keys(key)), None, self)

    def wait_all(self) -> None:
        """Waits for this worker's transfers, their callbacks, and the transfers that those start.

        GPU arrays still need their future's `wait`, which orders their stream.
        """
        while True:
            runs = self._callbacks.runs
            self._native.wait_all()
            self._callbacks.drain()
            if self._callbacks.runs == runs:
                return

    def join(self) -> None:
        """Sits out all rounds until every other worker has joined, or is in a collective call."""
        self._native.join()

    def barrier(self) -> None:
        """Blocks until every worker has called it.

        Like every collective call, it implies `join`, and raises on all workers if their calls
        differ.
        """
        self._native.barrier()

    def broadcast(self, array: Array, root: int = 0) -> None:
        """Overwrites `array` with the root's. Collective."""
        self._native.broadcast(targets([array]), root)

    def allreduce(self, array: Array, op: Reduction = "sum") -> None:
        """Overwrites `array` with its reduction over the workers, in rank order. Collective.

        A "mean" is for floating-point types, and divides by the number of workers that take part.
        """
        self._native.allreduce(targets([array]), member_named("op", op, _core.ReduceOp))

    def allgather(self, part: Array, out: Array, *, lengths: Sequence[int] | None = None) -> None:
        """Overwrites `out` with every worker's `part`, in rank order, bit for bit. Collective.

        The parts follow each other along the first axis of `out`, and one of length 1 may lack that
        axis. The part of a worker that has left the job is zeros. The arrays may overlap.

        Args:
            lengths: Each rank's extent along that axis, if they differ. The same on every worker.
        """
        self._native.allgather(sources([part]), targets([out]), _lengths(lengths))

    def reduce_scatter(
        self,
        whole: Array,
        out: Array,
        op: Reduction = "sum",
        *,
        lengths: Sequence[int] | None = None,
    ) -> None:
        """Overwrites `out` with this worker's part of the `allreduce` of `whole`. Collective.

        `whole` is divided into parts as the output of `allgather` is.
        """
        reduction = member_named("op", op, _core.ReduceOp)
        self._native.reduce_scatter(sources([whole]), targets([out]), reduction, _lengths(lengths))

    def save(
        self, path: Path, blob: bytes = b"", *, keep: int = 2, allow_nan: bool = False
    ) -> None:
        """Adds a generation to the checkpoint at `path`, which every server sees. Collective.

        It holds every key's value, optimizer state and step counts, and the lowest rank's `blob` of
        up to 8 MiB, and is durable when this returns.

        Args:
            keep: How many generations stay, with the new one.
            allow_nan: Otherwise NaN in a key that an optimizer trains raises, and nothing is saved.
        """
        keep = check_range("keep", keep, 1, 31)
        self._native.save(os.fsencode(path), _blob(blob), keep, allow_nan)

    def save_every(
        self,
        period: int,
        step: int,
        path: Path,
        blob: bytes = b"",
        *,
        keep: int = 2,
        allow_nan: bool = False,
    ) -> bool:
        """For the top of each step: saves, and returns True, at positive multiples of `period`.

        Workers that wait in `join` or another collective call meanwhile need not call it.
        """
        keep = check_range("keep", keep, 1, 31)
        where = os.fsencode(path)
        return self._native.save_every(period, step, where, _blob(blob), keep, allow_nan)

    def load(self, path: Path, *, allow_unrelated: bool = False) -> LoadResult:
        """Overwrites or creates a checkpoint's keys, and returns its blob. Collective.

        Workers still call `init`, `table` and `set_optimizer`, before or after.

        Args:
            path: A checkpoint, for its newest generation, or the folder of one generation.
            allow_unrelated: Otherwise it raises if the checkpoint has none of the store's keys. If
                those are made later, their first push raises.
        """
        blob, missing, unexpected = self._native.load(os.fsencode(path), allow_unrelated)
        result = LoadResult(blob)
        result.missing_keys = [key.decode(errors="surrogateescape") for key in missing]
        result.unexpected_keys = [key.decode(errors="surrogateescape") for key in unexpected]
        return result

    def resume(self, keys: Keys) -> ResumePoint:
        """Says at which step to begin, given keys that every step pushes or skips.

        That is 0 in a new job, the saved number after `load`, and in a restarted worker the first
        step that any of `keys` lacks from its rank. Such a worker must not repeat the collective
        calls that are counted, and must make the others.
        """
        return ResumePoint(*self._native.resume(_core.Keys(keys)))

    def close(self) -> None:
        """Finishes this worker's transfers and leaves the job for good. The others go on.

        Raises an `Error` that nobody has waited for. A second call does nothing.
        """
        self._lifetime.close()

    def abort(self, reason: str) -> None:
        """Leaves as if this worker had died. Where that fails the job, all nodes give `reason`."""
        self._lifetime.abort(reason)


class _Layouts(dict[str, Layout]):
    def __missing__(self, name: str) -> NoReturn:
        raise Error(
            ErrorCode.NOT_FOUND, f"key '{name}' is unknown. Call init or table for it first."
        )


def _some_keys(key: Keys | None) -> _core.Keys | None:
    return None if key is None else _core.Keys(key)


def _ids_for(keys: _core.Keys, ids: object) -> _core.Arrays:
    # With a bare key, a list holds the ids themselves.
    return _core.ids([ids] if keys.is_bare else ids)


def _lengths(lengths: Sequence[int] | None) -> list[int]:
    try:
        return [] if lengths is None else [check_range("a length", n, 0, 63) for n in lengths]
    except TypeError:
        raise invalid(f"lengths is {lengths!r}. Pass an integer for each worker.") from None


def _blob(blob: object) -> bytes:
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise invalid(f"the blob is a {type(blob).__name__}. Encode it as bytes.")
    return bytes(blob)
