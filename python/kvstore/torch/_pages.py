"""Keeps a Python state of any size in a table, where checkpoints and other workers find it."""

import io
from typing import Any

import numpy as np
import torch

from kvstore import KVStore
from kvstore._errors import invalid
from kvstore.torch._trainer import has_rounds

_WORDS_IN_A_PAGE = 2048
_BYTES_IN_A_PAGE = 8 * _WORDS_IN_A_PAGE
# The header is a row whose words are the first page's id, the state's bytes, and its step.
_HEADER_ID = -1


def serialize(state: Any) -> bytes:
    """Refuses a state that could not be loaded without running code from the checkpoint."""
    file = io.BytesIO()
    torch.save(_without_numpy_scalars(state), file)
    file.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise invalid(
            f"the state to be saved needs {', '.join(sorted(unsafe))}. Keep to tensors and plain "
            "Python values, or allow those with torch.serialization.add_safe_globals."
        )
    return file.getvalue()


def _without_numpy_scalars(value: Any) -> Any:
    """Converts them, since a schedule that is written with NumPy makes such learning rates."""
    if type(value) is dict:
        return {key: _without_numpy_scalars(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy_scalars, value))
    return value.item() if isinstance(value, np.generic) else value


class Pages:
    def __init__(self, store: KVStore, key: str) -> None:
        self._table = store.table(key, _WORDS_IN_A_PAGE, dtype="int64", optimizer="assign")
        # Without rounds, several workers may write at once.
        self._first_id = 0 if has_rounds(store) else store.rank << 32

    def write(self, serialized: bytes, step: int) -> None:
        """One worker calls this, while the others sit out its rounds."""
        ids = _page_ids(self._first_id, len(serialized))
        padded = serialized.ljust(len(ids) * _BYTES_IN_A_PAGE, b"\0")
        pages = np.frombuffer(padded, np.int64).reshape(-1, _WORDS_IN_A_PAGE)
        self._table.push(ids, pages, async_op=True).wait()
        header = np.zeros((1, _WORDS_IN_A_PAGE), np.int64)
        header[0, :3] = self._first_id, len(serialized), step
        self._table.push([_HEADER_ID], header).wait()

    def step(self) -> int | None:
        """The step of the last finished write, or None if there was none."""
        _, size, step = self._header()
        return step if size else None

    def read(self) -> Any:
        first_id, size, _ = self._header()
        pages = self._table.pull(_page_ids(first_id, size))
        return torch.load(io.BytesIO(pages.data.cast("B")[:size]), "cpu", weights_only=True)

    def _header(self) -> list[int]:
        return [int(word) for word in self._table.pull([_HEADER_ID])[0, :3]]


def _page_ids(first_id: int, size: int) -> range:
    return range(first_id, first_id - (-size // _BYTES_IN_A_PAGE))
