"""Trains the click model. It goes on from its checkpoint, if there is one."""

import argparse
from pathlib import Path

import torch
from clicks import training_batch
from model import ClickModel, report

import kvstore.torch


def train(
    checkpoint: Path, epochs: int, steps_per_epoch: int, batch_size: int, plots: Path | None
) -> None:
    model = ClickModel()
    groups = [
        {"params": [*model.bottom.parameters(), *model.top.parameters()]},
        {"params": list(model.tables.parameters()), "updater": "rowwise_adagrad", "lr": 0.1},
    ]
    optimizer = kvstore.torch.DistributedOptimizer(torch.optim.Adam(groups, lr=0.005), model)
    store = optimizer.store
    steps = epochs * steps_per_epoch
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=steps)

    optimizer.track(scheduler=scheduler)
    try:
        optimizer.load(checkpoint)
    except kvstore.Error as error:
        # A damaged checkpoint has another code, and must not be taken for a first run.
        if error.code != kvstore.ErrorCode.NOT_FOUND:
            raise
    if optimizer.steps > 0:
        print(f"resuming at step {optimizer.steps}")
    scalars = None
    if plots and store.rank == 0:
        # This needs the tensorboard package. It forgets the steps that a resumed job does again.
        from torch.utils.tensorboard import SummaryWriter

        scalars = SummaryWriter(plots, purge_step=optimizer.steps + 1, flush_secs=5)

    while optimizer.steps < steps:
        # This also takes the replacement of a dead worker to the job's learning rate.
        while scheduler.last_epoch < optimizer.steps:
            scheduler.step()
        if optimizer.save_every(steps_per_epoch, checkpoint) and store.rank == 0:
            print(f"epoch {optimizer.steps // steps_per_epoch}/{epochs}: {report(model)}")
        batch = training_batch(optimizer.steps, batch_size).share(store.rank, store.num_workers)
        optimizer.zero_grad()
        loss = model.train().loss(batch)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if scalars:
            scalars.add_scalar("train/loss", loss.item(), optimizer.steps)

    if scalars:
        scalars.close()
    optimizer.save(checkpoint)
    if store.rank == 0:
        print(f"trained: {report(model)}")
    store.close()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a directory that every node sees")
    parser.add_argument("--epochs", type=positive, default=5, help="each ends with a checkpoint")
    parser.add_argument("--steps", type=positive, default=200, help="in an epoch")
    parser.add_argument("--batch", type=positive, default=512, help="over all workers")
    parser.add_argument("--tensorboard", type=Path, help="a directory for worker 0's losses")
    flags = parser.parse_args()
    # The workers may share a machine, and these products are too small to gain from threads.
    torch.set_num_threads(1)
    torch.manual_seed(1)
    train(flags.checkpoint, flags.epochs, flags.steps, flags.batch, flags.tensorboard)
