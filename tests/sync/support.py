from unittest import TestCase

import torch
import torch.distributed as dist
from torch import nn

from whyhang import sync


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


def is_last():
    return sync.rank() == size() - 1


raises = TestCase().assertRaisesRegex  # the ranks' Python may have no pytest


def assert_same_everywhere(tensors):
    bits = torch.cat([tensor.detach().double().flatten() for tensor in tensors])
    assert (sync.gather(bits[None]) == bits).all()


def trainee(*layers):
    """Different on each rank."""
    torch.manual_seed(sync.rank())
    model = nn.Sequential(nn.Linear(3, 3), *layers, nn.Linear(3, 1))
    return model, torch.optim.Adam(model.parameters(), 0.1)


def train(model, optimizer, batches=2, **options):
    with sync.steps(range(batches), model, optimizer, **options) as loop:
        for _ in loop:
            loop.backward(model(torch.randn(4, 3)).square().mean())
