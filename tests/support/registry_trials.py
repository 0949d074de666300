"""Runs scripts with `-p packages`, in namespaces where only the suite's mirror can be reached.

Each line of stdin has the fields of a `Workflow` as JSON, and is answered with what happened.
"""

import json
import sys
from pathlib import Path

from support import registries
from support.env import COMMAND
from workflows.runner import Machine, Workflow

# All that the sandbox can read of its settings.
DUMP = "trap 'env >> seen; find ~ -name src -prune -o -type f -size -9 -exec cat {} + >> seen' EXIT\n"


def trial(machine, workflow):
    answers, kept = machine.env.state / "default-registries", machine.env.root / "answers"
    if answers.exists():  # Asking every tool again would take most of the time.
        answers.rename(kept)
    machine.reset(workflow)
    if kept.exists():
        machine.env.state.mkdir(parents=True, exist_ok=True)
        kept.rename(answers)
    argv = [COMMAND, "exec", "-p", "packages", *workflow.flags, "--", "bash", "-ec", DUMP + workflow.script]
    result = machine.run(argv, machine.work)
    files = [*machine.env.state.glob("runs/*.jsonl"), *machine.work.glob("seen")]
    return {
        "status": result.returncode,
        "output": result.stdout + result.stderr,
        "seen": "".join(path.read_text(errors="replace") for path in files),
        "requests": [
            [each["method"], each["path"], registries.carries_secret(each["headers"])]
            for server in machine.servers
            for each in server.requests
        ],
    }


if __name__ == "__main__":
    machine = Machine(Path(sys.argv[1]))
    for line in sys.stdin:
        print(json.dumps(trial(machine, Workflow("", "", **json.loads(line)))), flush=True)
