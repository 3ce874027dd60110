"""The least that each feature must do, in one process with no library."""

import os
import socket
from pathlib import Path

import numpy as np

from interfaces.batch import Array, Batch, Calls, Place


def _write(path: Path, array: Array) -> None:
    with path.open("wb") as file:
        file.write(array.data)
        file.flush()
        os.fsync(file.fileno())


def _read(path: Path, array: Array) -> Array:
    with path.open("rb") as file:
        file.readinto(array.data)
    return array


class Floor:
    rank = 0
    ranks = 1

    def __init__(self, place: Place) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._near = socket.create_connection(listener.getsockname())
            self._far, _ = listener.accept()

    def _round_trip(self, *copies: tuple[Array, Array]) -> None:
        """One thread plays both ends, so nobody is woken. A copy is a source and a target."""
        for sender, receiver in ((self._near, self._far), (self._far, self._near)):
            sender.send(b"x")
            receiver.recv(1)
        for source, target in copies:
            np.copyto(target, source)

    def bind(self, batch: Batch) -> Calls:
        if batch.codec != "none":
            return {}
        values, outs = batch.values, batch.outs
        stored, scratch = np.ones_like(outs), np.ones_like(outs)
        random = np.random.default_rng(0)
        rows: list[Array] = []

        def pull() -> None:
            self._round_trip((stored, outs))

        def push_rows() -> None:
            self._round_trip((values, stored))
            rows[:] = [stored]

        def pull_rows() -> None:
            if rows:
                pull()
            else:
                random.standard_normal(dtype=np.float32, out=outs)

        return {
            "init": lambda: self._round_trip((outs, stored)),
            "pull": pull,
            "pushpull": lambda: self._round_trip((values, stored), (stored, outs)),
            "table": rows.clear,
            "push_rows": push_rows,
            "pull_rows": pull_rows,
            "barrier": self._round_trip,
            "connect": lambda: None,
            "read": pull,
            "save": lambda: _write(batch.checkpoint, stored),
            "load": lambda: _read(batch.checkpoint, stored),
            "export": lambda: _write(batch.export, _read(batch.checkpoint, scratch)),
            "read_export": lambda: _read(batch.export, outs),
        }

    def close(self) -> None:
        self._near.close()
        self._far.close()
