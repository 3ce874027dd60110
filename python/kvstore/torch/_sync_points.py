"""The optimizer's join, save and load, after which all workers have the furthest worker's state.

DistributedOptimizer calls this on the training thread. Each of the three makes exactly one counted
collective call, after all its other barriers, so a worker that replaces one that died in the middle
can repeat it. That is why the workers compare their steps through a table: an allgather would be
counted too, and the workers that have passed it would not come to it again.
"""

import numpy as np

from kvstore import KVStore, LoadResult
from kvstore._arrays import NumPyArray
from kvstore._errors import refused
from kvstore._values import Path
from kvstore.torch._replica import OWN_KEYS, WEIGHTS_ONLY, Replica
from kvstore.torch._trainer import Trainer

_BLOB_PREFIX = b"kvstore.torch 1, step "
# A sync point is numbered by the collective calls before it, but every periodic save has this.
_PERIODIC = -1
# In each rank's row with this number, the steps are replaced by the index of a parameter with NaN.
_NAN_ROW = (1 << 32) - 1


class SyncPoints:
    def __init__(self, store: KVStore) -> None:
        self.replica = Replica(store)
        self._store = store
        # A row for each rank and optimizer: the last sync point that it reached, and its steps.
        self._steps_table = store.table(f"{OWN_KEYS}/steps", 2, dtype="int64", optimizer="assign")

    def join(self) -> None:
        self._publish_from_furthest()
        self._store.barrier()
        self.replica.fetch()

    def save(self, path: Path, keep: int, allow_nan: bool) -> None:
        self._publish_from_furthest(refuses_nan=not allow_nan)
        try:
            self._store.save(path, self._blob(), keep=keep, allow_nan=allow_nan)
        finally:
            # Even if the save failed, the workers' steps count as equal, so their state must be.
            self.replica.fetch()

    def save_every(
        self, period: int, trainer: Trainer, path: Path, keep: int, allow_nan: bool
    ) -> bool:
        """Uses no barrier before the save, since one would release workers that wait in a join."""
        if period > 0 and trainer.steps > 0 and trainer.steps % period == 0:
            self._check_trainers()
            if not allow_nan:
                # The workers that get here have equal replicas, so all of them raise.
                self._refuse_nan(self.replica.find_nan())
            # If a predecessor got this far, the others will not come to another round.
            total = self.replica.total_steps()
            if not (self._store.restarted and self.replica.pages.step() == total):
                snapshot = self.replica.snapshot()
                self._post_steps(_PERIODIC)
                steps = self._read_steps(_PERIODIC).sum(axis=1)
                if np.argmax(steps == total) == self._store.rank:
                    self.replica.publish(snapshot)
        return self._store.save_every(
            period, trainer.steps, path, self._blob(), keep=keep, allow_nan=allow_nan
        )

    def load(self, path: Path) -> LoadResult:
        self._check_trainers()
        if self._store.restarted and (self.replica.total_steps() or self._collective_calls()):
            # The job is past its load, and the servers have newer weights.
            if self.replica.pages.step() is not None:
                self.replica.fetch()
            return LoadResult()
        blob = self._store.load(path)
        if not blob.startswith(_BLOB_PREFIX):
            raise refused(
                f"'{path}' was not saved by a DistributedOptimizer of this version. {WEIGHTS_ONLY}"
            )
        if int(blob.removeprefix(_BLOB_PREFIX)) != self.replica.pages.step():
            raise refused(
                f"a worker died while '{path}' was saved, so its buffers and tracked state are "
                f"older than its weights. {WEIGHTS_ONLY}"
            )
        for trainer, steps in zip(self.replica.trainers, self.replica.fetch(), strict=True):
            trainer.steps = steps
        return blob

    def _publish_from_furthest(self, refuses_nan: bool = False) -> None:
        self._check_trainers()
        self._store.join()
        sync_point = self._collective_calls()
        self._post_steps(sync_point, self.replica.find_nan() if refuses_nan else -1)
        self._store.join()
        if refuses_nan:
            self._refuse_nan(int(self._read_rows(sync_point)[:, -1].max()))
        steps = self._read_steps(sync_point)
        for trainer, of_ranks in zip(self.replica.trainers, steps.T, strict=True):
            if np.ptp(of_ranks[of_ranks >= 0]) > 0:
                trainer.catch_up(int(of_ranks.max()))
                self._store.join()
        # Every worker takes a snapshot, so that all raise if the state cannot be saved.
        snapshot = self.replica.snapshot()
        if np.argmax(steps.sum(axis=1)) == self._store.rank:
            self.replica.publish(snapshot)

    def _refuse_nan(self, place: int) -> None:
        if place >= 0:
            key, _ = self.replica.stepped_on_workers()[place]
            raise refused(
                f"'{key}' has NaN in its value or its optimizer's state, so nothing was saved, and "
                "the last checkpoint is as it was. Load that one, and look for the cause, such as "
                "a learning rate that is too high. To save all the same, pass allow_nan=True."
            )

    def _check_trainers(self) -> None:
        for trainer in self.replica.trainers:
            trainer.before_sync_point()

    def _collective_calls(self) -> int:
        return self._store.resume([]).collective_calls

    def _blob(self) -> bytes:
        return _BLOB_PREFIX + b"%d" % self.replica.total_steps()

    def _row_ids(self) -> NumPyArray:
        ranks = np.arange(self._store.num_workers, dtype=np.int64)
        return (ranks[:, None] << 32) + [*range(len(self.replica.trainers)), _NAN_ROW]

    def _post_steps(self, sync_point: int, nan_place: int = -1) -> None:
        numbers = [*(trainer.steps for trainer in self.replica.trainers), nan_place]
        # An empty row reads as zeros, which must not look like 0 steps at sync point 0.
        rows = np.array([[sync_point, number + 1] for number in numbers], np.int64)
        self._steps_table.push(self._row_ids()[self._store.rank], rows).wait()

    def _read_steps(self, sync_point: int) -> NumPyArray:
        """The steps by rank and optimizer, with -1 for a rank that has not reached the point."""
        return self._read_rows(sync_point)[:, :-1]

    def _read_rows(self, sync_point: int) -> NumPyArray:
        rows = self._steps_table.pull(self._row_ids())
        return np.where(rows[..., 0] == sync_point, rows[..., 1] - 1, -1)


def sync_points_of(store: KVStore) -> SyncPoints:
    """All optimizers on a store share one instance, since a checkpoint holds all its keys."""
    attributes = vars(store)
    if "_torch_sync_points" not in attributes:
        attributes["_torch_sync_points"] = SyncPoints(store)
    sync_points: SyncPoints = attributes["_torch_sync_points"]
    return sync_points
