import pytest


@pytest.fixture(autouse=True)
def in_a_scratch_home(world):
    return world
