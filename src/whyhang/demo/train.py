"""Fits a line on three ranks, once for each learning rate, with early stopping."""

import multiprocessing
import tempfile
import warnings

warnings.filterwarnings("ignore", "Failed to initialize NumPy")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.parallel import DistributedDataParallel as DDP  # noqa: E402
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset  # noqa: E402

RANKS = 3


def make_loader(size: int) -> DataLoader:
    x = torch.linspace(-1, 1, size).unsqueeze(1)
    noise = torch.tensor([0.3, 0.0, -0.3]).repeat(size // 3).unsqueeze(1)
    data = TensorDataset(x, 2 * x + noise)
    return DataLoader(data, batch_size=8, sampler=DistributedSampler(data, shuffle=False))


def validate(model: nn.Module, loader: DataLoader) -> float:
    with torch.no_grad():
        return float(sum(nn.functional.mse_loss(model(x), y) for x, y in loader)) / len(loader)


def search(rank: int, meeting: str) -> None:
    dist.init_process_group("gloo", meeting, rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    train_loader, val_loader = make_loader(96), make_loader(24)
    for rate in (0.1, 0.2):
        model = DDP(nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        for epoch in range(20):
            for x, y in train_loader:
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(model(x), y)
                loss.backward()
                optimizer.step()
            val_loss = validate(model, val_loader)
            if rank == 0:
                print(f"rate {rate}, epoch {epoch}: validation loss {val_loss:.3f}", flush=True)
            if val_loss < 0.085:
                break
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        meeting = f"file://{folder}/store"
        spawn = multiprocessing.get_context("spawn")
        ranks = [spawn.Process(target=search, args=(rank, meeting)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    raise SystemExit(any(process.exitcode for process in ranks))
