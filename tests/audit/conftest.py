import pytest


@pytest.fixture(autouse=True)
def in_a_scratch_home(env):
    return env
