import pytest

from tests.cluster.lab import Lab


@pytest.fixture
def lab(jobs):
    made = Lab(jobs)
    yield made
    made.close()
