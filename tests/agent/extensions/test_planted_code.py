import shlex

import pytest
from sandbox_first_agent.extensions import planted_code
from support.env import put

from sandbox import PolicyError
from sandbox.policy.taint import Taint

RUNS_CODE = """
"$CLAUDE_PROJECT_DIR"/check
${CLAUDE_PROJECT_DIR}/a\\ b.sh
~/project/check || true
sh -e $HOME/project/check
python3 -u ~/project/check
node --require /clean/a.js ~/project/check
env A=1 timeout 5 bash ~/project/check
. ~/project/check
cd "$CLAUDE_PROJECT_DIR" && ./check
cd ~/project; python3 -m check
cd ~/project && npm test
cd ~/project && uv run /clean/a.py
make -C ~/project
npm test --prefix ~/project
uv --directory ~/project run server
uvx --from=$HOME/project server
python3 -m pytest ~/project/tests
java -cp ~/project:/clean Main
sh -c 'sh -c "$CLAUDE_PROJECT_DIR/check"'
echo "$(~/project/check)"
cat ~/project/check | sh
sh < ~/project/check
eval "$(cat ~/project/check)"
D=~/project; $D/check
for f in ~/project/hooks/*; do $f; done
export PATH=~/project/bin:$PATH; tool
PYTHONPATH=~/project python3 /clean/a.py
"$(jq -r .cwd)/check"
awk -f ~/project/check
unknown-runner ~/project/check.ts
~/bin/linked
~/bin/wrapped
"""
RUNS_NONE = """
cat >> "$CLAUDE_PROJECT_DIR/hook.log"
jq -r .tool_name | tee -a ~/project/log
grep -q TODO ~/project/main.py
cd ~/project && git status > status.txt
cd ~/project && python3 /clean/check.py main.py
python3 /clean/check.py ~/project/main.py
LOG=~/project/log /clean/log.sh "$CLAUDE_PROJECT_DIR"
python3 -c 'print(1)' < ~/project/data
python3 -m server ~/project
npx -y server-filesystem ~/project
pnpm dlx server ~/project
deno run -A npm:server ~/project
uvx mcp-server-git --repository ~/project
UV_CACHE_DIR=~/project/cache uvx server
"""


def check(env, command):
    environ = env.environ | {"CLAUDE_PROJECT_DIR": str(env.work)}
    return planted_code.check("it", ["sh", "-c", command], environ, Taint([str(env.work)]), "move it")


def test_a_command_that_names_tainted_code_is_refused(env):
    put(env.home / "bin/wrapped", f"#!{env.work}/.venv/bin/python\n", 0o755)
    (env.home / "bin/linked").symlink_to(env.work / "check")
    for command in RUNS_CODE.strip().split("\n"):
        with pytest.raises(PolicyError, match="takes code from"):
            pytest.fail(f"{command} passed: {check(env, command)}")


def test_a_command_may_use_a_tainted_folder_as_data(env):
    assert not any(check(env, command) for command in RUNS_NONE.strip().split("\n"))


def test_shells_within_shells_are_bounded(env):
    command = "true"
    for _ in range(9):
        command = shlex.join(["sh", "-c", command])
    with pytest.raises(PolicyError, match="too many"):
        check(env, command)


def test_no_variable_names_a_tainted_path(env):
    work = put(env.home / "my project/a", "").parent
    (env.home / "link").symlink_to(work)
    dropped = {
        "VIRTUAL_ENV": f"{work}/.venv",
        "NODE_OPTIONS": f'--no-warnings --require "{work}/a.js"',
        "RUBYOPT": f"-I{work}/lib",
        "JAVA_TOOL_OPTIONS": f"-javaagent:{work}/a.jar=x",
        "LD_PRELOAD": f"/lib/a.so {env.home}/link/b.so",
        "BASH_ENV": "$HOME/link/rc",
        "ENV": "./rc",
        "PERL5LIB": f"/clean:{work}",
        "NODE_PATH": "node_modules",
    }
    kept = {"HOME": str(env.home), "URL": "https://a.test/b", "LANG": "C.UTF-8", "NEAR": f"{work}2"}
    searched = {"PATH": f":.:bin:{work}/bin:/usr/bin", "PYTHONPATH": f"{work}:/clean"}
    cleaned = planted_code.clean_environment(dropped | kept | searched, Taint([str(work)]))
    assert cleaned == kept | {"PATH": "/usr/bin", "PYTHONPATH": "/clean"}
