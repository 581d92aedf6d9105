"""Float16 training with three stacked losses, and TensorBoard on rank 0.

An overflow on one rank skips that update on all, and the gradient histograms leave out what is not
finite, which would make TensorBoard raise on rank 0 alone.
"""

import argparse
import os
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import trange

from whyhang import sync

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EPOCHS = 25
LOSS_WEIGHTS = {"digit": 1.0, "parity": 0.3, "pixels": 2.0}


def digits():
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images).float() / 16, torch.tensor(labels))
    return random_split(data, [0.7, 0.15, 0.15], torch.Generator().manual_seed(0))


def measure(model, images, labels):
    """The losses, stacked in the order of LOSS_WEIGHTS, and the accuracy."""
    images, labels = images.to(DEVICE), labels.to(DEVICE)
    with torch.autocast(DEVICE, torch.float16):
        digit, parity, pixels = model(images).split([10, 2, 64], dim=1)
        losses = [
            F.cross_entropy(digit, labels),
            F.cross_entropy(parity, labels % 2),
            F.mse_loss(pixels, images),
        ]
    return torch.stack(losses), (digit.argmax(1) == labels).float().mean()


@torch.no_grad()
def evaluate(model, data):
    mean = sync.Mean()
    for images, labels in DataLoader(data, 128, sampler=sync.shard(data)):
        losses, accuracy = measure(model.eval(), images, labels)
        mean.add(dict(zip(LOSS_WEIGHTS, losses, strict=True), accuracy=accuracy), len(images))
    return mean.compute()


def train(train_set, validation_set, test_set, out):
    from torch.utils.tensorboard import SummaryWriter

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 76)
    ).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**24)  # so high that it overflows at first
    weights = torch.tensor(list(LOSS_WEIGHTS.values()), device=DEVICE)
    loader = DataLoader(train_set, 32, sampler=sync.shard(train_set, shuffle=True))
    board = SummaryWriter(out) if sync.rank() == 0 else None
    updates = 0

    def log_gradients():
        nonlocal updates
        if board and updates % 20 == 0:
            board.add_scalar("loss scale", scaler.get_scale(), updates)
            for name, parameter in model.named_parameters():
                if len(finite := parameter.grad[parameter.grad.isfinite()]):
                    board.add_histogram(f"gradients/{name}", finite, updates)
        updates += 1

    for epoch in (progress := trange(EPOCHS, desc="epoch", disable=sync.rank() != 0)):
        loader.sampler.set_epoch(epoch)
        with sync.steps(
            loader, model.train(), optimizer, scaler=scaler, clip=1.0, after_update=log_gradients
        ) as loop:
            for images, labels in loop:
                losses, _ = measure(model, images, labels)
                loop.backward(losses @ weights, weight=len(images))
        scores = evaluate(model, validation_set)
        progress.set_postfix(scores)
        for name, score in scores.items() if board else ():
            board.add_scalar(f"validation/{name}", score, epoch)

    accuracy = evaluate(model, test_set)["accuracy"]
    if board:
        board.close()
        print(f"held-out accuracy {accuracy:.3f}; see `tensorboard --logdir {out}`")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nprocs", type=int, default=2, help="processes to start")
    parser.add_argument("--out", type=Path, default=Path("runs/mixed_precision"))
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
