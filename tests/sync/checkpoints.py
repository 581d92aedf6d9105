"""Scenarios for `save` and `load`."""

import argparse
import copy
import random
from pathlib import Path

import numpy
import torch
from torch import nn

from tests.sync.support import is_last, raises, train, trainee
from whyhang import sync


def _draws():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


def that_each_ranks_generators_and_all_values_come_back():
    random.seed(sync.rank()), numpy.random.seed(sync.rank()), torch.manual_seed(sync.rank())
    sync.save("deep/er/a.pt", {"gain": torch.ones(2), "best": numpy.float64(0.5), "later": [1]})
    wanted, gain = _draws(), nn.Parameter(torch.zeros(2))
    state = {"gain": gain, "best": 9.0}
    assert sync.load("deep/er/a.pt", state)
    assert (_draws(), state["best"], state["later"]) == (wanted, 0.5, [1])
    assert state["gain"] is gain
    assert gain.tolist() == [1, 1]


def that_a_value_which_would_not_load_is_refused_by_name():
    sync.save("kept.pt", {"epoch": 1})
    with raises(TypeError, "'options'"):
        sync.save("kept.pt", {"epoch": 2, "options": argparse.Namespace()})
    assert torch.load("kept.pt", weights_only=True)["epoch"] == 1
    assert not list(Path().glob(".kept*"))


def _spoil(whole):
    content, saved = whole.read_bytes(), torch.load(whole, weights_only=True)
    weights = saved["model"]["0.weight"].cpu().numpy().tobytes()
    Path("cut.pt").write_bytes(content[: len(content) // 2])
    Path("empty.pt").write_bytes(b"")
    Path("flipped.pt").write_bytes(content.replace(weights, weights[::-1]))
    torch.save(saved["model"], "foreign.pt")
    torch.save(argparse.Namespace(), "object.pt")
    torch.save(saved | {"whyhang.sync": {"version": 2}}, "newer.pt")
    torch.save({key: value for key, value in saved.items() if key != "epoch"}, "lacking.pt")
    saved["model"]["1.weight"] = torch.ones(9, 9)
    torch.save(saved, "other.pt")


def that_a_refused_file_is_named_and_changes_nothing():
    model, optimizer = trainee()
    train(model, optimizer)
    sync.save("whole.pt", {"optimizer": optimizer, "model": model, "epoch": 5})
    sync.on_main(_spoil, Path("whole.pt"))
    model, optimizer = trainee()
    state, before = {"optimizer": optimizer, "model": model, "epoch": 0}, copy.deepcopy(model)
    reasons = {
        "cut": "cut off", "empty": "cut off", "flipped": "damaged", "foreign": "not written",
        "object": "not written", "newer": "version 2", "lacking": "'epoch'", "other": "'model'",
    }  # fmt: skip
    for name, reason in reasons.items():
        with raises(RuntimeError, f"{name}.pt .*{reason}"):
            sync.load(f"{name}.pt", state)
        torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
        assert (state["epoch"], dict(optimizer.state)) == (0, {})
    with raises(RuntimeError, "'extra'"):
        sync.load("whole.pt", state | ({"extra": 1} if is_last() else {}))
    assert not optimizer.state
