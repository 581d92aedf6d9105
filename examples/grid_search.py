"""Tries a three-layer classifier over a grid of settings, each with early stopping.

Every rank gets the same validation loss, so stopping is a plain `if`. The file that is left holds
the best model of all trials.
"""

import argparse
import itertools
import math
import os
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import tqdm

from whyhang import sync

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRID = {"width": (32, 128), "lr": (1e-2, 3e-3, 1e-1)}
MOST_EPOCHS, PATIENCE = 30, 4


def digits():
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images).float() / 16, torch.tensor(labels))
    return random_split(data, [0.7, 0.15, 0.15], torch.Generator().manual_seed(0))


def classifier(width):
    return nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    ).to(DEVICE)


@torch.no_grad()
def evaluate(model, data):
    mean = sync.Mean()
    for images, labels in DataLoader(data, 128, sampler=sync.shard(data)):
        logits, labels = model(images.to(DEVICE)), labels.to(DEVICE)
        accuracy = (logits.argmax(1) == labels).float().mean()
        mean.add({"loss": F.cross_entropy(logits, labels), "accuracy": accuracy}, len(labels))
    return mean.compute()


def epochs(model, lr, train_set, validation_set):
    """Trains, and yields the validation loss after each epoch, until it stops falling."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    loader = DataLoader(train_set, 32, sampler=sync.shard(train_set, shuffle=True))
    lowest, stale = math.inf, 0
    for epoch in range(MOST_EPOCHS):
        loader.sampler.set_epoch(epoch)
        with sync.steps(loader, model, optimizer) as loop:
            for images, labels in loop:
                loss = F.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
                loop.backward(loss, weight=len(labels))
        yield (loss := evaluate(model, validation_set)["loss"])
        lowest, stale = min(lowest, loss), 0 if loss < lowest else stale + 1
        if stale >= PATIENCE:
            break


def train(train_set, validation_set, test_set, out):
    best = {"loss": math.inf}
    trials = tqdm(list(itertools.product(*GRID.values())), desc="trial", disable=sync.rank() != 0)
    for width, lr in trials:
        torch.manual_seed(0)
        model = classifier(width)
        for loss in epochs(model, lr, train_set, validation_set):
            trials.set_postfix(width=width, lr=lr, loss=loss, best=best["loss"])
            if loss < best["loss"]:
                best = {"loss": loss, "width": width, "lr": lr}
                sync.save(out / "best.pt", best | {"model": model})

    sync.load(out / "best.pt", {"model": (model := classifier(best["width"]))})
    accuracy = evaluate(model, test_set)["accuracy"]
    sync.on_main(print, f"held-out accuracy {accuracy:.3f}, of {best}, in {out / 'best.pt'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nprocs", type=int, default=2, help="processes to start")
    parser.add_argument("--out", type=Path, default=Path("runs/grid_search"))
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        sync.launch(train, *digits(), options.out, nprocs=options.nprocs)
    else:  # torchrun has started the processes
        if gpus := torch.cuda.device_count():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
        has_own_gpu = gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
        torch.distributed.init_process_group("nccl" if has_own_gpu else "gloo")
        train(*digits(), options.out)
        torch.distributed.destroy_process_group()
