"""Trains through a custom autograd operator for a fixed number of iterations.

A second head tells 3 from 8, so batches with neither skip it, on some ranks and not on others. The
loader restarts whenever it runs out, and the learning rate changes with every iteration.
"""

import argparse
import itertools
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
ITERATIONS = 1500


def digits():
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images).float() / 16, torch.tensor(labels))
    return random_split(data, [0.8, 0.2], torch.Generator().manual_seed(0))


class Quantise(torch.autograd.Function):
    """Rounds to sixteen levels between 0 and 4, and passes the gradient on within that range."""

    @staticmethod
    def forward(context, values):
        context.save_for_backward((values > 0) & (values < 4))
        return (values.clamp(0, 4) * 3.75).round() / 3.75

    @staticmethod
    def backward(context, gradient):
        (in_range,) = context.saved_tensors
        return gradient * in_range


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.digit, self.twins = (
            nn.Linear(64, 128),
            nn.Linear(128, 10),
            nn.Linear(128, 2),
        )

    def forward(self, images):
        features = Quantise.apply(self.trunk(images))
        return self.digit(features), features

    def loss(self, images, labels):
        is_twin = (labels == 3) | (labels == 8)
        logits, features = self(images.to(DEVICE))
        loss = F.cross_entropy(logits, labels.to(DEVICE))
        if is_twin.any():
            is_eight = (labels[is_twin] == 8).long().to(DEVICE)
            loss = loss + 0.2 * F.cross_entropy(self.twins(features[is_twin]), is_eight)
        return loss


def restarting(loader):
    for epoch in itertools.count() if len(loader) else ():
        loader.sampler.set_epoch(epoch)
        yield from loader


def train(train_set, test_set, out):
    torch.manual_seed(0)
    model = Net().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=ITERATIONS)
    loader = DataLoader(train_set, 12, sampler=sync.shard(train_set, shuffle=True))
    batches = itertools.islice(restarting(loader), ITERATIONS)
    with sync.steps(batches, model, optimizer, clip=1.0, after_update=schedule.step) as loop:
        for images, labels in tqdm(loop, "iteration", ITERATIONS, disable=sync.rank() != 0):
            loop.backward(model.loss(images, labels), weight=len(labels))

    with torch.no_grad():
        batches = DataLoader(test_set, 128, sampler=sync.shard(test_set))
        hits = sync.gather([model(x.to(DEVICE))[0].argmax(1).cpu() == y for x, y in batches])
    sync.save(out / "model.pt", {"model": model})
    sync.on_main(print, f"held-out accuracy {hits.float().mean():.3f}, in {out / 'model.pt'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nprocs", type=int, default=2, help="processes to start")
    parser.add_argument("--out", type=Path, default=Path("runs/custom_operator"))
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
