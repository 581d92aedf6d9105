"""`whyhang.sync` and the examples, with CUDA tensors."""

import pytest
import torch

from tests.support.jobs import gpus
from tests.sync import examples
from tests.sync.ranks import SCENARIOS
from tests.sync.world import World
from whyhang import sync

pytestmark = [pytest.mark.gpu, pytest.mark.job]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("ranks"), 2, "nccl")


@pytest.mark.xdist_group("scenarios")
@pytest.mark.parametrize("name", SCENARIOS)
def test(world, name):
    world.assert_holds(name)


@pytest.mark.xdist_group("scenarios")
def test_whyhang_raises_no_alarm(world):
    world.assert_no_alarm()


def test_launch_and_on_main_give_each_rank_tensors_on_its_own_gpu(tmp_path):
    def work(given):
        torch.rand(1, device="cuda")
        sync.save(tmp_path / "state.pt", {})
        drawn = torch.rand(1, device="cuda")
        sync.load(tmp_path / "state.pt", {})
        assert torch.rand(1, device="cuda") == drawn
        shared = sync.on_main(lambda: torch.nn.Linear(2, 1).to("cuda", torch.bfloat16))
        assert given.tolist() == [[0, 2], [1, 3]]
        places = torch.tensor([[shared.weight.device.index, given.device.index]], device="cuda")
        return torch.distributed.get_backend(), sync.gather(places)

    backend, places = sync.launch(work, torch.arange(4, device="cuda").view(2, 2).T, nprocs=2)
    second = min(gpus() - 1, 1)
    assert (backend, places.tolist()) == ("nccl" if second else "gloo", [[0, 0], [second, second]])


@pytest.mark.parametrize("name", examples.SCRIPTS)
def test_each_example_learns(jobs, name):
    pytest.importorskip("sklearn")
    examples.assert_learns(jobs.run(examples.command(name, 2)), 2)


def test_the_notebook_learns_features(jobs):
    pytest.importorskip("sklearn")
    examples.assert_notebook_learns(jobs)
