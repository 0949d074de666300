import pytest
from support.env import put

from sandbox.backends.limits import defaults
from sandbox.backends.limits.cgroups import Hierarchy


@pytest.mark.parametrize(("above", "cap"), [("3000", 1500), ("100", 1024)])
def test_the_process_cap_leaves_half_to_the_user_but_is_never_small(tmp_path, above, cap):
    put(tmp_path / "user.slice/pids.max", above)
    own = put(tmp_path / "user.slice/session.scope/pids.max", "max").parent
    assert defaults.processes({"pids": Hierarchy(2, tmp_path, own)}) == cap
