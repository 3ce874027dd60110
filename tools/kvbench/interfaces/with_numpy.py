"""The Python package, on NumPy's arrays."""

from typing import Any

import kvstore
from interfaces.batch import Array, Batch, Calls, Place


class NumPy:
    def __init__(self, place: Place) -> None:
        self.store = kvstore.create("dist_sync")
        self.rank, self.ranks = self.store.rank, self.store.num_workers
        self.reader: kvstore.Reader | None = None

    def wrap(self, array: Array) -> Any:
        """The array that the store is given, in the same memory."""
        return array

    def connect(self, batch: Batch) -> None:
        self.reader = kvstore.connect(batch.job_file)

    def bind(self, batch: Batch) -> Calls:
        store, keys, table = self.store, batch.keys, batch.name
        values, outs = ([self.wrap(row) for row in x] for x in (batch.values, batch.outs))
        ids = self.wrap(batch.ids)
        all_values, all_outs = self.wrap(batch.values), self.wrap(batch.outs)
        store.set_compression(batch.codec)

        def pushpull_each() -> None:
            for key, value, out in zip(keys, values, outs, strict=True):
                store.pushpull(key, value, out, async_op=True)
            store.wait_all()

        def read() -> None:
            assert self.reader
            pull = self.reader.pull
            for future in [pull(*each, async_op=True) for each in zip(keys, outs, strict=True)]:
                future.wait()

        return {
            "init": lambda: store.init(keys, outs),
            "pull": lambda: store.pull(keys, outs),
            "pushpull": lambda: store.pushpull(keys, values, outs),
            "pushpull_each": pushpull_each,
            "table": lambda: store.table(table, batch.outs.shape[1], init="normal", scale=1),
            "push_rows": lambda: store.push_rows(table, ids, all_values, async_op=True).wait(),
            "pull_rows": lambda: store.pull_rows(table, ids, all_outs),
            "barrier": store.barrier,
            "broadcast": lambda: store.broadcast(all_outs),
            "allreduce": lambda: store.allreduce(all_outs),
            "connect": lambda: self.connect(batch),
            "read": read,
            "save": lambda: store.save(batch.checkpoint),
            "load": lambda: store.load(batch.checkpoint),
        }

    def close(self) -> None:
        if self.reader:
            self.reader.close()
        self.store.close()
