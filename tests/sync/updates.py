"""Scenarios for what `steps` computes."""

import contextlib
import copy
import random

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.sync.support import assert_same_everywhere, is_last, size, train, trainee
from whyhang import sync
from whyhang.sync import _buckets

SEEDS = range(100)


class Plan:
    """What each rank does in each turn, drawn from a seed."""

    def __init__(self, seed):
        draw = random.Random(seed)
        self.ranks, self.accumulate = draw.randint(1, 4), draw.randint(1, 4)
        self.clip, self.wraps = draw.choice((None, 0.3)), draw.random() < 0.3
        self.turns = [
            [
                {
                    "inputs": [draw.gauss(0, 1) for _ in range(3)],
                    "weight": draw.choice((0, 0.5, 1, 3, 40, 4096)),
                    "layers": [layer for layer in range(4) if draw.random() < 0.6] or [0],
                    "skips": draw.random() < 0.2,
                    "stops": draw.random() < 0.04,
                }
                for _ in range(draw.randint(0, 7))
            ]
            for _ in range(self.ranks)
        ]

    def windows(self):
        stops = [at + 1 for own in self.turns for at, turn in enumerate(own) if turn["stops"]]
        end = min(stops, default=7)
        for start in range(0, end, self.accumulate):
            turns = (
                t for own in self.turns for t in own[start : min(start + self.accumulate, end)]
            )
            if window := [turn for turn in turns if turn["weight"] and not turn["skips"]]:
                yield window


def _loss(layers, turn):
    values = torch.tensor(turn["inputs"], dtype=torch.float64)
    for layer in turn["layers"]:
        values = layers[layer](values).tanh()
    return values.square().mean()


def _state(layers):
    return copy.deepcopy([(each.detach(), each.grad) for each in layers.parameters()])


def _layers(seed):
    torch.manual_seed(seed)
    layers = nn.ModuleList(nn.Linear(3, 3).double() for _ in range(4))
    return layers, torch.optim.SGD(layers.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


def _in_one_process(plan):
    (layers, optimizer), states = _layers(0), []
    for window in plan.windows():
        optimizer.zero_grad()
        total = sum(_loss(layers, turn) * turn["weight"] for turn in window)
        (total / sum(turn["weight"] for turn in window)).backward()
        if plan.clip:
            nn.utils.clip_grad_norm_(layers.parameters(), plan.clip)
        optimizer.step()
        states.append(_state(layers))
    return states


def _on_the_ranks(plan):
    (layers, optimizer), states = _layers(sync.rank()), []
    model = DistributedDataParallel(layers) if plan.wraps and size() > 1 else layers
    with sync.steps(
        plan.turns[sync.rank()], model, optimizer, accumulate=plan.accumulate, clip=plan.clip,
        after_update=lambda: states.append(_state(layers)),
    ) as loop:  # fmt: skip
        for turn in loop:
            if not turn["skips"]:
                loop.backward(_loss(layers, turn), turn["weight"])
            if turn["stops"]:
                break
    assert_same_everywhere(layers.parameters())
    return states


@contextlib.contextmanager
def _small_buckets():
    usual = _buckets._FIRST_BYTES, _buckets._BYTES
    _buckets._FIRST_BYTES = _buckets._BYTES = 90
    yield
    _buckets._FIRST_BYTES, _buckets._BYTES = usual


def that_each_update_of_a_drawn_plan_is_that_of_one_process():
    plans = {seed: plan for seed in SEEDS if (plan := Plan(seed)).ranks == size()}
    assert len(plans) > 15
    for seed, plan in plans.items():
        with _small_buckets():
            got, wanted = _on_the_ranks(plan), _in_one_process(plan)
        torch.testing.assert_close(got, wanted, msg=lambda why, seed=seed: f"seed {seed}: {why}")


def that_a_growing_weight_does_not_overflow_half_precision():
    model, optimizer = trainee()
    scaler = torch.amp.GradScaler(torch.ones(()).device.type, 256.0)
    with sync.steps((1, 10**6), model, optimizer, accumulate=2, scaler=scaler) as loop:
        for weight in loop:
            loop.backward(model(torch.ones(3)).half().float().mean(), weight)
    assert scaler.get_scale() == 256


def that_optimizer_state_and_parameters_outside_the_model_are_kept_equal():
    model, _ = trainee()
    gain = nn.Parameter(torch.rand(()))
    optimizer = torch.optim.Adam([*model.parameters(), gain], 0.1)
    (model(torch.randn(3)).sum() * gain).backward()
    optimizer.step()  # each rank's own
    with sync.steps(range(2), model, optimizer) as loop:
        for _ in loop:
            optimizer.zero_grad()  # needless, and harmless here
            loop.backward(model(torch.randn(3)).sum() * gain)
    assert_same_everywhere([*model.parameters(), gain])


def that_channels_last_works_with_a_fused_optimizer():
    def trained(run):
        torch.manual_seed(0)
        model = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
        run(model, optimizer)
        return model.state_dict()

    def together(model, optimizer):
        with sync.steps([0], model, optimizer) as loop:
            for _ in loop:
                loop.backward(model(images).square().mean())

    def alone(model, optimizer):
        model(images).square().mean().backward()
        optimizer.step()

    images = torch.linspace(-2, 1, 18).view(1, 2, 3, 3).sin()
    torch.testing.assert_close(trained(together), trained(alone))


def that_frozen_parameters_come_from_the_busiest_rank_and_caches_stay():
    model, optimizer = trainee()
    model[0].bias.requires_grad_(False).zero_()
    model.register_buffer("cache", torch.zeros(1))
    with sync.steps(range(1 + is_last()), model, optimizer) as loop:
        for _ in loop:
            model[0].bias += 1
            model.cache = torch.zeros(1 + sync.rank())
    assert (model[0].bias.tolist(), len(model.cache)) == ([2] * 3, 1 + sync.rank())


def that_a_backward_which_fails_halfway_drops_its_window_everywhere():
    def refuse(gradient):
        raise MemoryError

    model, optimizer = trainee()
    with _small_buckets(), sync.steps(range(4), model, optimizer, accumulate=2) as loop:
        for turn in loop:
            hidden = model[0](torch.ones(3))
            if is_last() and turn == 1:
                hidden.register_hook(refuse)
            with contextlib.suppress(MemoryError):
                loop.backward(model[1](hidden).sum())
    assert optimizer.state[model[0].weight]["step"] == 1
    assert_same_everywhere(model.parameters())


def that_after_update_may_meet_and_its_last_error_reaches_all():
    def after_update():
        assert sync.on_main(int, "7") == 7
        if is_last():
            raise KeyError("late")

    model, optimizer = trainee()
    for stops in (False, True):
        try:
            with sync.steps([0], model, optimizer, accumulate=3, after_update=after_update) as loop:
                for _ in loop:
                    loop.backward(model(torch.ones(3)).sum())
                    if stops:
                        break
        except KeyError:
            train(model, optimizer)
        else:
            raise AssertionError("the error was lost")
