"""The interfaces that are compiled. Each timed call crosses ctypes once."""

import ctypes
import json
import os
import subprocess
from functools import partial

import numpy as np

from interfaces.batch import CALLS, Batch, Calls, Place


class _Batch(ctypes.Structure):
    """Mirrors the one in interface.h."""

    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("name", "codec", "checkpoint", "job_file")),
        *((name, ctypes.c_int64) for name in ("count", "size")),
        *((name, ctypes.c_void_p) for name in ("values", "outs", "ids")),
    )


class Native:
    """Loads the module that is named after the interface."""

    def __init__(self, place: Place) -> None:
        self._build = place.build
        path = place.build / "lib" / f"libkvbench_{place.interface}_interface.so"
        # Open MPI's plug-ins look for its symbols in the global scope.
        self._library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self._library.KvbenchOpen.restype = self._library.KvbenchFind.restype = ctypes.c_void_p
        rank, ranks = ctypes.c_int(), ctypes.c_int()
        session = self._library.KvbenchOpen(ctypes.byref(rank), ctypes.byref(ranks))
        self._session = ctypes.c_void_p(session)
        self.rank, self.ranks = rank.value, ranks.value

    def bind(self, batch: Batch) -> Calls:
        texts = map(
            os.fsencode, (batch.name, batch.codec, str(batch.checkpoint), str(batch.job_file))
        )
        addresses = (array.ctypes.data for array in (batch.values, batch.outs, batch.ids))
        self._batch = _Batch(*texts, *batch.outs.shape, *addresses)
        self._library.KvbenchBind(self._session, ctypes.byref(self._batch))
        return {
            name: partial(self._library.KvbenchCall, ctypes.c_void_p(call))
            for name in CALLS
            if (call := self._library.KvbenchFind(self._session, name.encode()))
        }

    def close(self) -> None:
        self._library.KvbenchClose(self._session)


def _read_safetensors(batch: Batch) -> None:
    data = batch.export.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for key, out in zip(batch.keys, batch.outs, strict=True):
        out[:] = np.frombuffer(data, np.float32, out.size, start + header[key]["data_offsets"][0])


class Cpp(Native):
    """It stands for kvctl too, which is the only way to export."""

    def bind(self, batch: Batch) -> Calls:
        command = [self._build / "bin" / "kvctl", "checkpoint", "export"]
        words = [*map(str, command), str(batch.checkpoint), str(batch.export)]
        return super().bind(batch) | {
            "export": lambda: subprocess.run(words, check=True) if self.rank == 0 else None,
            "read_export": partial(_read_safetensors, batch),
        }
