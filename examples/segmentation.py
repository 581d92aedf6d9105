"""Names the digit in a noisy image and marks its strokes. Kill it and start it again: it resumes.

The ranks have unequal numbers of batches, gradients are accumulated with a partial last window, and
the learning rate warms up with each update and then falls on a plateau.
"""

import argparse
import math
import os
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split
from tqdm import trange

from whyhang import sync

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EPOCHS, WARM_UP_EPOCHS = 16, 2
SCAN_SIZES = (60, 240, 110, 300, 150, 90)  # the data comes in scans, and no scan is split


def digits():
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels))
    return random_split(data, [0.7, 0.15, 0.15], torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        )
        self.digit = nn.Sequential(
            nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(256, 10)
        )
        self.mask = nn.Conv2d(16, 1, 1)

    def forward(self, images):
        features = self.trunk(images)
        return self.digit(features), self.mask(features)


def measure(model, images, labels):
    images, labels = images.to(DEVICE), labels.to(DEVICE)
    strokes = images > 0.5
    digit, mask = model(images + 0.1 * torch.randn_like(images))
    class_loss = F.cross_entropy(digit, labels)
    mask_loss = F.binary_cross_entropy_with_logits(mask, strokes.float())
    overlap, union = (strokes & (mask > 0)).sum((2, 3)), (strokes | (mask > 0)).sum((2, 3))
    return {
        "loss": class_loss + mask_loss,
        "accuracy": (digit.argmax(1) == labels).float().mean(),
        "iou": (overlap / union.clamp(min=1)).mean(),
    }


@torch.no_grad()
def evaluate(model, data):
    mean = sync.Mean()
    for images, labels in DataLoader(data, 128, sampler=sync.shard(data)):
        mean.add(measure(model.eval(), images, labels), len(images))
    return mean.compute()


def own_scans(data):
    scans = torch.arange(len(data)).split([*SCAN_SIZES, len(data) - sum(SCAN_SIZES)])
    return Subset(data, [int(index) for scan in sync.shard(scans) for index in scans[scan]])


def train(train_set, validation_set, test_set, out):
    torch.manual_seed(sync.rank())  # the ranks draw different noise; the weights start as rank 0's
    torch.backends.cudnn.deterministic = True
    model, own = Net().to(DEVICE), own_scans(train_set)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    state = {"model": model, "optimizer": optimizer, "warm_up": warm_up, "plateau": plateau}
    state |= {"epoch": 0, "best": math.inf}
    if sync.load(out / "last.pt", state):
        sync.on_main(print, f"resuming after epoch {state['epoch']}")

    for epoch in (
        progress := trange(state["epoch"], EPOCHS, desc="epoch", disable=sync.rank() != 0)
    ):
        loader = DataLoader(own, 12, sampler=torch.randperm(len(own)).tolist())
        after_update = warm_up.step if epoch < WARM_UP_EPOCHS else None
        running = sync.Mean()
        with sync.steps(
            loader, model.train(), optimizer, accumulate=4, after_update=after_update
        ) as loop:
            for turn, (images, labels) in enumerate(loop):
                scores = measure(model, images, labels)
                loop.backward(scores["loss"], weight=len(images))
                running.add(scores, len(images))
                if turn % 10 == 0:
                    progress.set_postfix(running.compute())  # of the ranks that still have batches
        loss = evaluate(model, validation_set)["loss"]
        if epoch >= WARM_UP_EPOCHS:
            plateau.step(loss)
        if loss < state["best"]:  # the same on every rank
            sync.save(out / "best.pt", {"model": model})
        state.update(epoch=epoch + 1, best=min(loss, state["best"]))
        sync.save(out / "last.pt", state)

    sync.load(out / "best.pt", {"model": model})
    scores = evaluate(model, test_set)
    sync.on_main(print, f"held-out accuracy {scores['accuracy']:.3f}, IoU {scores['iou']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nprocs", type=int, default=2, help="processes to start")
    parser.add_argument("--out", type=Path, default=Path("runs/segmentation"))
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
