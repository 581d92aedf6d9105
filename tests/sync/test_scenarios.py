"""Every scenario on one to four ranks, under `whyhang run`, which must find nothing wrong."""

import pytest

from tests.sync.ranks import SCENARIOS
from tests.sync.world import World

pytestmark = pytest.mark.job


SIZES = [1, 2, pytest.param(3, marks=pytest.mark.versions), pytest.param(4, marks=pytest.mark.slow)]


@pytest.fixture(scope="module", params=SIZES)
def world(request, tmp_path_factory):
    return World(tmp_path_factory.mktemp("ranks"), request.param, "gloo")


@pytest.mark.parametrize("name", SCENARIOS)
def test(world, name):
    world.assert_holds(name)


def test_whyhang_raises_no_alarm(world):
    world.assert_no_alarm()
