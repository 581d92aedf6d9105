"""Scenarios in which one rank misuses `steps`, and every rank gets the error."""

import contextlib

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.sync.support import assert_same_everywhere, is_last, raises, size, train, trainee
from whyhang import sync


def _loss(model):
    return model(torch.ones(3)).sum()


def _shared_layer_loss(model):
    hidden = torch.ones(3, requires_grad=True)
    for _ in range(2):
        hidden = checkpoint(model[0], hidden, use_reentrant=True)
    return model[1](hidden).sum()


MISTAKES = {
    "at most once": lambda loop, model: [loop.backward(_loss(model)) for _ in range(2)],
    "gradients were changed": lambda loop, model: model.zero_grad(),
    "zeroes, unscales and clips": lambda loop, model: nn.utils.clip_grad_value_(
        model.parameters(), 0, foreach=False
    ),
    "cannot be -1": lambda loop, model: loop.backward(_loss(model), -1),
    "use_reentrant=False": lambda loop, model: loop.backward(_shared_layer_loss(model)),
    "its one optimizer": lambda loop, model: torch.optim.SGD(model.parameters()).step(),
    "sync.save was called in the body": lambda loop, model: sync.save("never.pt", {}),
    "sync.steps was called in the body": lambda loop, model: train(*trainee()),
    "runs once": lambda loop, model: iter(loop),
}


def that_each_mistake_in_the_body_raises_everywhere_and_drops_the_window():
    for said, mistake in MISTAKES.items():
        model, optimizer = trainee()
        with raises(Exception, said), sync.steps(range(3), model, optimizer, accumulate=2) as loop:
            for turn in loop:
                if is_last() and turn == 1:
                    mistake(loop, model)
                    continue
                loop.backward(_loss(model))
        assert not optimizer.state
        assert all(each.grad is None for each in model.parameters())
        assert_same_everywhere(model.parameters())


def that_a_body_which_catches_everything_cannot_hide_another_ranks_error():
    def batches():
        yield 0
        if is_last():
            raise OSError("unreadable")
        yield from (1, 2)

    model, optimizer = trainee()
    with raises(OSError, "unreadable"), sync.steps(batches(), model, optimizer) as loop:
        for _ in loop:
            with contextlib.suppress(Exception):
                sync.any(True)
            with contextlib.suppress(Exception):
                loop.backward(_loss(model))


def that_different_calls_in_the_body_name_their_lines():
    if size() > 1:
        with raises(RuntimeError, r"sync.any at .*misuse.py"), sync.steps([0], *trainee()) as loop:
            for _ in loop:
                sync.any(True) if is_last() else sync.gather([])


def that_unfreezing_in_the_body_is_refused():
    model, optimizer = trainee()
    model[0].requires_grad_(False)
    with raises(RuntimeError, "unfrozen"), sync.steps([0], model, optimizer) as loop:
        for _ in loop:
            loop.backward(_loss(model.requires_grad_()))


def that_bad_or_unequal_settings_are_refused_before_any_batch():
    with raises(ValueError, "accumulate"):
        train(*trainee(), accumulate=0 if is_last() else 1)
    with raises(RuntimeError, "sparse"):
        train(*trainee(nn.Embedding(2, 2, sparse=is_last())))
    with raises(TypeError, "with sync.steps"):
        iter(sync.steps([], *trainee()))
    if size() == 1:
        return
    with raises(RuntimeError, "differ in accumulate"):
        train(*trainee(), accumulate=1 + is_last())
    with raises(RuntimeError, "differ in 1.weight"):
        train(*trainee(nn.LayerNorm(3 + is_last())))


def that_ddp_settings_which_would_be_ignored_are_refused():
    if size() > 1:
        model, optimizer = trainee()
        with raises(RuntimeError, "static_graph"):
            train(DistributedDataParallel(model, static_graph=True), optimizer)
        (hooked := DistributedDataParallel(model)).register_comm_hook(None, fp16_compress_hook)
        with raises(RuntimeError, "comm hook"):
            train(hooked, optimizer)


def that_sharded_models_are_refused():
    if size() > 1:
        from torch.distributed._composable.fsdp import fully_shard
        from torch.distributed.device_mesh import init_device_mesh

        mesh = init_device_mesh(torch.ones(()).device.type, (size(),))
        model = fully_shard(nn.Linear(4, 4), mesh=mesh)
        with raises(RuntimeError, "FSDP"):
            train(model, torch.optim.SGD(model.parameters()))
