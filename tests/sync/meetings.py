"""Scenarios for the calls outside a loop."""

import torch

from tests.sync.support import is_last, raises, size
from whyhang import sync


class Unrebuildable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def that_one_call_may_come_from_different_lines():
    if is_last():
        assert sync.any(torch.ones(()))
    else:
        assert sync.any(0)


def that_calls_out_of_step_name_each_line_and_leave_the_ranks_in_step():
    if size() > 1:
        with raises(RuntimeError, rf"rank {size() - 1}: sync.gather at .*meetings.py:\d+"):
            sync.gather([]) if is_last() else sync.any(False)
    assert sync.any(is_last())


def that_a_mean_is_exact_in_half_precision_and_is_not_reset():
    mean = sync.Mean()
    for _ in range(50):
        mean.add({"x": torch.tensor([2000.0 + 2 * sync.rank()], dtype=torch.float16)}, 4096)
    assert mean.compute() == mean.compute() == {"x": 1999.0 + size()}
    with raises(ValueError, "shape"):
        mean.add({"y": 1.0, "x": torch.ones(2)})
    assert list(mean.compute()) == ["x"]


def that_gather_takes_long_empty_and_scalar_rows():
    rows = torch.full((500 * sync.rank(), 2), sync.rank())
    gathered = sync.gather(rows if sync.rank() else torch.tensor([]))
    assert gathered[..., :1].flatten().tolist() == [
        r for r in range(size()) for _ in range(500 * r)
    ]
    assert sync.gather([torch.tensor(True)]).tolist() == [True] * size()
    assert sync.gather([]).shape == (0,)
    assert sync.gather([torch.ones(1)] if is_last() else []).device == torch.ones(1).device


def that_one_ranks_bad_rows_raise_on_all():
    with raises(RuntimeError, "needs a gradient"):
        sync.gather(torch.ones(1, requires_grad=is_last()))
    with raises(TypeError, "list of tensors"):
        sync.gather([1.0] if is_last() else [])
    if size() > 1:
        with raises(ValueError, "different shapes"):
            sync.gather(torch.ones(1, 2 + is_last()))


def that_shards_are_even_and_leave_the_random_state_alone():
    before = torch.get_rng_state()
    for length in range(7):
        own = list(sampler := sync.shard(range(length), shuffle=True, seed=3))
        assert len(own) == len(sampler) in (length // size(), length // size() + 1)
        assert sorted(sync.gather(torch.tensor(own)).tolist()) == list(range(length))
    assert torch.equal(before, torch.get_rng_state())


def that_on_main_shares_large_results_and_awkward_errors():
    def fail():
        raise Unrebuildable("this", "that")

    assert sync.on_main(bytes, 100_000) == bytes(100_000)
    with raises(RuntimeError if sync.rank() else Unrebuildable, "this and that"):
        sync.on_main(fail)
    with raises(TypeError, "pickle"):
        sync.on_main(lambda: (each for each in ()))
    with raises(RuntimeError, "inside sync.on_main"):
        sync.on_main(sync.any, True)
