"""What does not depend on the backend. tests/conformance/test_library.py has the rest."""

import pytest

from sandbox import PolicyError, Process, Sandbox


def test_a_path_given_in_place_of_the_policy_is_refused(env):
    for wrong in (str(env.work), {}):
        with pytest.raises(PolicyError, match="give a Policy"):
            Sandbox(wrong).close()
    Sandbox(None, env.work).close()


def test_interrupting_run_kills_the_command(env, monkeypatch):
    def interrupted(process):
        processes.append(process)
        raise KeyboardInterrupt

    processes, wait = [], Process.wait
    with Sandbox() as box:
        monkeypatch.setattr(Process, "wait", interrupted)
        with pytest.raises(KeyboardInterrupt):
            box.run(["sleep", "10"])
        assert wait(processes[0]).exit_code == 137
