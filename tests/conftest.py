import signal

import pytest
from hypothesis import settings

from tests.support.jobs import Jobs

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# A shell that starts the tests in the background has them ignore Ctrl-C, and jobs would inherit
# that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def jobs(tmp_path):
    started = Jobs(tmp_path)
    yield started
    started.clean_up()
