"""Jobs on NCCL. Where the ranks outnumber the GPUs, each passes for a host of its own."""

import os
import textwrap

import pytest

from tests.support.jobs import IMPORTS, gpus

IS_VIRTUAL = "VGPU_COUNT" in os.environ
virtual_only = pytest.mark.skipif(not IS_VIRTUAL, reason="the virtual GPU injects this fault")
PLACE = """\
rank = int(os.environ["RANK"])
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    os.environ["NCCL_HOSTID"] = str(rank)
device = torch.device("cuda", rank % torch.cuda.device_count())
"""
HELPERS = f"""\
synchronize = torch.cuda.synchronize


def spin_on_device(seconds):
    torch.cuda._sleep(int(seconds * {1e9 if IS_VIRTUAL else 1.8e9}))


def ones(count=1):
    return torch.ones(count, device=device)

"""
TRAINING = """\
dist.init_process_group("nccl")
torch.manual_seed(0)
model = DDP(nn.Linear(2, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def train_step(batch):
    optimizer.zero_grad()
    model(batch.to(device)).sum().backward()
    optimizer.step()


for warm_up in range(2):
    train_step(torch.ones(4, 2))
"""


def script(body, *, sets_device=True):
    """The body, with a model that has been trained for two steps unless it begins with its own init."""
    body = textwrap.dedent(body)
    training = "" if body.lstrip().startswith("dist.init_process_group") else TRAINING
    choice = "torch.cuda.set_device(device)" * sets_device
    return "\n".join((IMPORTS, PLACE, choice, HELPERS, training, body, "synchronize(device)\n"))


def needs_gpus(count):
    if gpus() < count:
        pytest.skip(f"needs {count} GPUs")
