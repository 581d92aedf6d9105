"""Every scenario on one to four ranks, under `whyhang run`, which must find nothing wrong."""

import pytest

from tests.support.jobs import ROOT, Jobs, gpus
from tests.sync.ranks import SCENARIOS

pytestmark = pytest.mark.job
WORLDS = [
    (1, "gloo"),
    (2, "gloo"),
    pytest.param((3, "gloo"), marks=pytest.mark.versions),
    (4, "gloo"),
    pytest.param((2, "nccl"), marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=WORLDS, ids=lambda world: f"{world[0]} on {world[1]}")
def world(request, tmp_path_factory):
    size, backend = request.param
    if backend == "nccl" and not gpus():
        pytest.skip("needs a GPU")
    jobs = Jobs(tmp_path_factory.mktemp("ranks"))
    jobs.env["PYTHONPATH"] = f"{ROOT}:{ROOT / 'src'}"
    text = f"from tests.sync.ranks import main\nmain({backend!r})"
    try:
        return size, jobs.folder, jobs.run(jobs.forked(text, size))
    finally:
        jobs.clean_up()


@pytest.mark.parametrize("name", SCENARIOS)
def test(world, name):
    size, folder, result = world
    outcomes = [file.read_text() for file in folder.glob(f"{name}.*")]
    assert outcomes == ["holds"] * size, "\n".join(outcomes) or result.stderr[-2000:]


def test_whyhang_raises_no_alarm(world):
    size, _, result = world
    assert (result.status, result.errors) == (0, []), result.stderr
    assert result.report["ranks"] == (size if size > 1 else 0)
