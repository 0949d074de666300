import json
import re
import shlex

from support.env import put
from support.scripted import call


def test_the_files_that_a_guard_lacks_are_named_with_the_flags_that_make_it_work(env, agent):
    claude = env.home / ".claude"
    put(claude / "blocked.txt", "forbidden\n")
    script = 'list="$HOME/.claude/blocked.txt"; [ -f "$list" ] && grep -qf "$list" && exit 2; exit 0'
    (claude / "hooks").mkdir()
    (claude / "hooks/a guard").symlink_to(put(env.home / "dotfiles/guard", script))
    hook = {"command": "/bin/sh", "args": [str(claude / "hooks/a guard")]}
    put(claude / "settings.json", json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}}))
    flags = shlex.split(re.search(r"too: (.*) \(or --write\)", agent().stderr)[1])
    assert len(flags) == 4
    model = agent([call("Bash", command=f"echo {word}") for word in ("forbidden", "fine")], flags=flags)
    assert [each.startswith("Refused") for each in model.outputs] == [True, False]
    assert "cannot see" not in model.stderr
