"""What the estimator and its model run on the executors."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from pyspark import cloudpickle
from pyspark.ml.linalg import DenseVector
from pyspark.sql import Row
from torch import Tensor, nn, optim

from kvstore import KVStore
from kvstore._errors import invalid
from kvstore.spark._examples import features_of, labels_of
from kvstore.spark._run import gpus
from kvstore.torch import DistributedOptimizer

_ON_SERVERS = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop)
_OF_CLASSES = (nn.functional.cross_entropy, nn.functional.nll_loss)


def pack(value: object) -> bytes:
    """Pickles `value` with the code of any class that a notebook or a script has defined."""
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=cloudpickle)
    return buffer.getvalue()


def unpack(packed: bytes) -> Any:
    return torch.load(io.BytesIO(packed), "cpu", weights_only=False)


class Trained(NamedTuple):
    # Only worker 0 returns this, since all workers have the same.
    weights: bytes | None
    losses: list[float]
    output_size: int


@dataclass(frozen=True)
class Recipe:
    module: bytes
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: Callable[..., optim.Optimizer]
    optimizer_options: dict[str, Any]
    epochs: int
    batch_size: int
    seed: int
    sparse: bool
    columns: tuple[str, str]

    def train(self, store: KVStore, rows: Iterator[Row]) -> Trained:
        examples = list(rows)
        device = _device()
        torch.manual_seed(self.seed + store.rank)
        module = unpack(self.module).to(device).train()
        plain = self.optimizer(module.parameters(), **self.optimizer_options)
        on_servers = type(plain) in _ON_SERVERS
        optimizer = DistributedOptimizer(
            plain, module, store, step_on="servers" if on_servers else "workers"
        )
        totals = np.zeros((self.epochs, 2))
        output_size = 0
        for total in totals:
            order = torch.randperm(len(examples)).tolist()
            for start in range(0, len(order), self.batch_size):
                batch = [examples[i] for i in order[start : start + self.batch_size]]
                loss, output_size = self._step(module, optimizer, batch, device)
                total += loss * len(batch), len(batch)
            optimizer.join()
        store.allreduce(totals)
        if not totals[0, 1]:
            raise invalid("the DataFrame has no rows. Check the filters that made it.")
        weights = pack(module.cpu().state_dict()) if store.rank == 0 else None
        return Trained(weights, (totals[:, 0] / totals[:, 1]).tolist(), output_size)

    def _step(
        self, module: nn.Module, optimizer: optim.Optimizer, batch: list[Row], device: torch.device
    ) -> tuple[float, int]:
        """Returns the loss, and the size of one row's output."""
        of_classes = self.loss in _OF_CLASSES or isinstance(
            self.loss, nn.CrossEntropyLoss | nn.NLLLoss
        )
        features = features_of([row[0] for row in batch], self.columns[0], self.sparse)
        labels = labels_of([row[1] for row in batch], self.columns[1], of_classes).to(device)
        optimizer.zero_grad()
        output = module(features.to(device))
        # Otherwise a column of labels would be broadcast against a row of outputs.
        loss = self.loss(
            output, labels.view_as(output) if labels.numel() == output.numel() else labels
        )
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return loss.item(), output[0].numel()


def predict(
    packed: bytes, column: str, sparse: bool, batch_size: int, rows: Iterable[Row]
) -> Iterator[tuple[object, ...]]:
    """Each row's last cell holds its features, and gives way to its prediction."""
    device = _device()
    module = unpack(packed).to(device).eval()
    remaining = iter(rows)
    while batch := list(itertools.islice(remaining, batch_size)):
        with torch.inference_mode():
            output = module(features_of([row[-1] for row in batch], column, sparse).to(device))
        for row, values in zip(batch, output.reshape(len(batch), -1).tolist(), strict=True):
            yield (*row[:-1], float(values[0]) if len(values) == 1 else DenseVector(values))


def _device() -> torch.device:
    given = gpus()
    return torch.device("cuda", given[0]) if given else torch.device("cpu")
