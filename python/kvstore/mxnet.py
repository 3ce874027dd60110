"""A store for MXNet 1.9.1's Gluon. It sums the gradients, and each worker runs MXNet's optimizer.

trainer = gluon.Trainer(net.collect_params(), "sgd", kvstore=kvstore.mxnet.DistKVStore())
"""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import mxnet as mx
import numpy as np

from kvstore import _core
from kvstore._errors import Error, ErrorCode, invalid, refused
from kvstore._store import KVStore, create
from kvstore._values import Keys

__all__ = ["DistKVStore"]

_NO_OPTIMIZER = (
    "MXNet's optimizers cannot run on these servers. Leave the Trainer's update_on_kvstore unset, "
    "and keep the state with its save_states and load_states."
)


@dataclasses.dataclass
class _SharedState:
    """The counts that all DistKVStores on one store share."""

    trainers: int = 0
    sums_since_barrier: int = 0
    # Trainers with a lower number than this have taken steps that some worker sat out.
    diverged: int = 0


_shared_states: weakref.WeakKeyDictionary[KVStore, _SharedState] = weakref.WeakKeyDictionary()


@functools.cache
def _this_worker() -> KVStore:
    return create("dist_sync")


@mx.kv.KVStoreBase.register
class DistKVStore(mx.kv.KVStoreBase):  # type: ignore[misc]
    """Takes the place of "dist_sync" in one `gluon.Trainer`. Its name to MXNet is "distkvstore".

    Args:
        store: A "dist_sync" or "local" store to use. By default, the process joins the job that
            its variables name, once for all instances, and leaves it at exit.
    """

    def __init__(self, store: KVStore | None = None) -> None:
        self._store = store or _this_worker()
        if self._store.type in ("dist_async", "dist_ssp"):
            raise invalid(
                f"a {self._store.type} store has no rounds in which to sum the gradients for "
                "MXNet's optimizers. Use dist_sync."
            )
        if self._store.restarted:
            raise refused(
                "a Gluon worker cannot replace one that died, since the servers have neither the "
                "weights nor the optimizer's state. Restart the job from your own checkpoint."
            )
        self._shared = _shared_states.setdefault(self._store, _SharedState())
        self._names: dict[str, str] = {}
        self._codec: str | None = None
        self._codec_options: dict[str, Any] = {}

    @property
    def type(self) -> str:
        """Has "dist" in it, which is how Gluon knows that there are other workers."""
        return "distkvstore"

    @property
    def rank(self) -> int:
        """This worker's number, from 0."""
        return self._store.rank

    @property
    def num_workers(self) -> int:
        """How many ranks the job has."""
        return self._store.num_workers

    def broadcast(self, key: Keys, value: Any, out: Any, priority: int = 0) -> None:
        """Creates `key`, and writes rank 0's `value` to `out`, which may be a list. Blocks."""
        keys, values, outs = _by_key(key, value, out)
        new: dict[str, str] = {}
        for each in keys:
            if each in self._names or each in new:
                raise invalid(
                    f"key {each!r} has been broadcast before. "
                    "Give each Trainer a DistKVStore of its own."
                )
            # Every Trainer numbers its keys from 0.
            new[each] = f"mxnet{self._number}/{each}"
        names = list(new.values())
        # A weight can be in oneDNN's own layout, which DLPack cannot describe; a copy is not.
        staged = [arrays[0].copy() for arrays in values]
        self._store.set_optimizer("assign", key=names)
        self._store.init(names, _to_read(staged))
        self._store.pull(names, _to_write(staged), priority=priority)
        for name, weight, arrays in zip(names, staged, outs, strict=True):
            for array in arrays:
                weight.copyto(array)
            if self._codec is not None and weight.dtype == np.float32:
                self._store.set_compression(self._codec, key=name, **self._codec_options)
        self._names |= new

    def pushpull(self, key: Keys, value: Any, out: Any = None, priority: int = 0) -> None:
        """Sums `value` over its list and all workers, into `out` or else in place. Blocks."""
        keys, values, outs = _by_key(key, value, value if out is None else out)
        for each in keys:
            if each not in self._names:
                raise Error(ErrorCode.NOT_FOUND, f"key {each!r} is unknown. Broadcast it first.")
        if keys and self._number < self._shared.diverged:
            raise refused(
                "the workers took different numbers of steps before a barrier, so their "
                "weights differ. Give each as many batches, or go on with a new Trainer and "
                "DistKVStore, which start from rank 0's weights."
            )
        names = [self._names[each] for each in keys]
        if len(names) > 1 and all(len(arrays) == 1 for arrays in values + outs):
            self._sum(names, [each for (each,) in values], [each for (each,) in outs], priority)
        else:
            # A store takes several devices' arrays for only one key at a time.
            for name, gradients, sums in zip(names, values, outs, strict=True):
                self._sum(name, gradients, sums, priority)

    def _sum(self, key: str | list[str], values: list[Any], outs: list[Any], priority: int) -> None:
        targets = _to_write(outs)
        in_place = len(values) == len(outs) and all(map(operator.is_, values, outs))
        # MXNet's engine knows nothing of the transfer, so that must not outlast this call.
        self._store.pushpull(
            key, targets if in_place else _to_read(values), targets, priority=priority
        )
        self._shared.sums_since_barrier += len(key) if isinstance(key, list) else 1

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """For float32 keys: {"type": "2bit", "threshold": 0.5}, or another of our codecs."""
        if self._names:
            raise refused(
                "some keys exist already. Set the compression before the first broadcast."
            )
        if "type" not in compression_params:
            raise invalid("the compression has no 'type'. Give one, such as '2bit'.")
        self._codec_options = dict(compression_params)
        self._codec = self._codec_options.pop("type")

    def is_capable(self, capability: str) -> bool:
        """False, for "optimizer"."""
        if capability.lower() != self.OPTIMIZER:
            raise invalid(f"{capability!r} is not a capability. Ask about 'optimizer'.")
        return False

    def set_optimizer(self, optimizer: Any) -> NoReturn:
        """Refused."""
        raise refused(_NO_OPTIMIZER)

    def save_optimizer_states(self, fname: str, dump_optimizer: bool = False) -> NoReturn:
        """Refused."""
        raise refused(_NO_OPTIMIZER)

    def load_optimizer_states(self, fname: str) -> NoReturn:
        """Refused."""
        raise refused(_NO_OPTIMIZER)

    def _barrier(self) -> None:
        """A barrier that also compares the workers' steps. It has the name of MXNet's own."""
        sums = self._shared.sums_since_barrier
        extremes = np.array([sums, -sums], np.int64)
        self._store.allreduce(extremes, "max")
        self._shared.sums_since_barrier = 0
        if extremes[0] != -extremes[1]:
            self._shared.diverged = self._shared.trainers

    @functools.cached_property
    def _number(self) -> int:
        # Taken at the first broadcast, since one worker may make an instance only to ask its rank.
        self._shared.trainers += 1
        return self._shared.trainers - 1


def _by_key(key: Keys, value: Any, out: Any) -> tuple[list[str], list[list[Any]], list[list[Any]]]:
    """The keys, and two lists of arrays for each, from any form that MXNet's stores take."""
    keys = _core.Keys(key)
    names = keys.names()
    values, outs = ([value], [out]) if keys.is_bare else (_listed(value), _listed(out))
    if not len(names) == len(values) == len(outs):
        raise invalid(
            f"got {len(names)} keys, {len(values)} values and {len(outs)} outputs. "
            "Pass as many of each."
        )
    values = list(map(_dense_arrays, values))
    return names, values, values if out is value else list(map(_dense_arrays, outs))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _dense_arrays(value: Any) -> list[Any]:
    arrays = _listed(value)
    if not arrays:
        raise invalid("a list of arrays is empty. Pass an array for each device.")
    for array in arrays:
        if not isinstance(array, mx.nd.NDArray) or array.stype != "default":
            raise invalid(f"got a {type(array).__name__}. Pass a dense NDArray of MXNet's.")
    return arrays


# Both wait for what MXNet's engine has queued on the arrays.
def _to_read(arrays: list[Any]) -> list[Any]:
    return [mx.nd.to_dlpack_for_read(array) for array in arrays]


def _to_write(arrays: list[Any]) -> list[Any]:
    return [mx.nd.to_dlpack_for_write(array) for array in arrays]
