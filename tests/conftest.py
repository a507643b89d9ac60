"""Settings for every test. Being here, this file also lets them import `samples` and `inside`."""

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("inside")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")
