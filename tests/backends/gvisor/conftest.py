import pytest
from support import gvisor


@pytest.fixture
def gvisor_env(env, monkeypatch):
    return gvisor.use(env, monkeypatch)
