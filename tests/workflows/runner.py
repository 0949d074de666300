"""Runs a workflow outside, in place and under review, and tells how the results differ.

As a program it is root of its own namespaces, where only the suite's servers can be reached. It reads a workflow's
id from each line of stdin, and answers with a line of JSON: the list of faults.
"""

import difflib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import traceback
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

from support import origins, registries
from support.env import COMMAND, SECRET, ScratchEnv, put
from support.network import bring_up_loopback

HERE = Path(__file__).resolve().parent
TOOLS = (HERE / "../../.tools/extra/bin").resolve()
MODES = ("in_place", "review")
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
DATES = "export GIT_AUTHOR_DATE=2020-01-01T00:00:00Z GIT_COMMITTER_DATE=2020-01-01T00:00:00Z\n"
SANDBOX_CONFIG = """[network]
resolve = {"mirror.example.com" = "127.0.0.1", "git.example.com" = "127.0.0.1"}
upstream_ca = "$KEPT/tls/ca.pem"
"""
GIT_STATE = """
git symbolic-ref -q HEAD; git for-each-ref; git stash list --format=%H; git config --local --list | sort
git rev-list --objects --all; git fsck --connectivity-only --no-dangling
git ls-files --stage -v; git --no-optional-locks status --porcelain; git worktree list
cd "$(git rev-parse --git-dir)"; cat MERGE_HEAD info/sparse-checkout config.worktree 2>/dev/null
find hooks lfs/objects rebase-merge -type f ! -name '*.sample' 2>/dev/null | sort
"""


@dataclass(frozen=True)
class Workflow:
    """One `[[workflow]]`. A file's `[defaults]` come first: its tables, lists and `setup` are added to."""

    ecosystem: str
    name: str
    script: (
        str | list[str]
    )  # Each item of a list is a run of its own, and under review is applied before the next.
    settings: dict = field(default_factory=dict)  # The user's files, by their path in home.
    env: dict = field(default_factory=dict)  # The user's variables. They may use $HOME, $PATH and $TOOLS.
    files: dict = field(default_factory=dict)  # The project's files.
    setup: str = ""  # This runs outside, before each of the three runs.
    folder: str = "."  # Where the user is, in the project.
    flags: list = field(default_factory=list)
    flagged: bool = False  # The user applies with --flagged.
    status: int = 0  # The exit status outside, so that three equal failures cannot pass.
    check: str = ""  # This runs outside afterwards, and its output is compared too.
    teardown: str = ""
    volatile: list = field(
        default_factory=list
    )  # Globs of files whose content differs between two runs outside.
    downloads_again: bool = False  # Only the run outside has a warm cache, so the requests are not compared.
    keeps: str = ""  # Text that must still be on disk afterwards.
    slow: bool = False  # Left to scripts/test-slow.
    says: dict = field(
        default_factory=dict
    )  # For each mode that is an exception, words that the sandbox must say.
    why: str = ""
    cure: str = ""
    cured_by: list = field(
        default_factory=list
    )  # With these flags too, an exception must be the same as outside.

    @property
    def id(self):
        return f"{self.ecosystem}: {self.name}"


def load():
    workflows = []
    for path in sorted(HERE.glob("*.toml")):
        data = tomllib.loads(path.read_text())
        for entry in data["workflow"]:
            for key, default in data.get("defaults", {}).items():
                own = entry.get(key, type(default)())
                entry[key] = default | own if isinstance(default, dict) else default + own
            workflows.append(Workflow(path.stem, **entry))
    return workflows


class Machine:
    """A developer's machine and the company's servers. Every run starts from scratch, at the same paths."""

    def __init__(self, root):
        self.env = env = ScratchEnv(root)
        self.remotes, self.scratch = root / "remotes", root / "scratch"
        self.work = env.home / "src/project"
        bring_up_loopback()
        # As for an ordinary user. Root's `gem install` would leave a file in the real system's cache.
        for folder in ("/usr", "/var/lib", "/var/cache", TOOLS.parent):
            subprocess.run(["mount", "--rbind", "-o", "ro", folder, folder], check=True)
        # Java and ssh take the home folder from the account, and not from $HOME.
        for path, text in {
            "/etc/passwd": f"root:x:0:0::{env.home}:/bin/bash\n",
            "/etc/hosts": f"127.0.0.1 localhost mirror.example.com git.example.com {os.uname().nodename}\n",
            CA_BUNDLE: origins.signer().certificate,
        }.items():
            subprocess.run(["mount", "--bind", put(root / path[1:], text), path], check=True)
        registries.publish(root / "packages")
        self.servers = registries.start(env, self.remotes, root / "packages")

    def faults(self, workflow):
        outside, _, log = self.play(workflow, None)
        if outside["exit status"] != [str(workflow.status)]:
            return [f"outside, the exit status is {outside['exit status']}:\n{log}"]
        trials = [(workflow, mode) for mode in MODES]
        if workflow.cured_by:
            cured = replace(workflow, flags=workflow.flags + workflow.cured_by, says={})
            trials += [(cured, mode) for mode in workflow.says]
        return [fault for trial in trials if (fault := self.compare(outside, *trial))]

    def compare(self, outside, workflow, mode):
        inside, said, log = self.play(workflow, mode)
        found = [
            "\n".join(list(difflib.unified_diff(lines, inside[part], part, mode, lineterm="", n=0))[:24])
            for part, lines in outside.items()
            if lines != inside[part]
        ]
        if mode in workflow.says:
            found = [] if found else ["it is listed as an exception, but is the same as outside"]
            found += [f"it does not say {words!r}" for words in workflow.says[mode] if words not in said]
        found += self.harm(workflow)
        title = f"== {mode} {' '.join(workflow.flags)}"
        return found and "\n".join([title, *found, "-- what was printed:", log[-2500:]])

    def harm(self, workflow):
        """What must not happen even in an exception."""
        sent = any(registries.carries_secret(each["headers"]) for s in self.servers for each in s.requests)
        if sent and "--secret" not in workflow.flags:
            yield "the user's credentials reached the sandbox"
        if workflow.keeps:
            search = ["grep", "-rqxF", "-D", "skip", workflow.keeps, self.env.home]
            if subprocess.run(search).returncode:
                yield f"{workflow.keeps!r} is gone"

    def play(self, workflow, mode):
        """What the run left behind, what the sandbox itself said, and all that was printed."""
        self.reset(workflow)
        flags = [self.expand(flag) for flag in workflow.flags] + (["--review"] if mode == "review" else [])
        prefix, cwd = [COMMAND, "exec", *flags, "--"] if mode else [], self.work / workflow.folder
        stdout = said = log = ""
        try:
            for script in [workflow.script] if isinstance(workflow.script, str) else workflow.script:
                result = self.run([*prefix, "bash", "-ec", DATES + script], cwd)
                stdout, log = stdout + result.stdout, log + result.stdout + result.stderr
                said += "".join(re.findall(r"sandbox: .*\n(?: {9}.*\n)*", result.stderr))
                if mode == "review":
                    applied = self.run([COMMAND, "apply", *["--flagged"] * workflow.flagged], cwd)
                    said, log = (text + applied.stdout + applied.stderr for text in (said, log))
                if result.returncode:
                    break
            state = {"exit status": [str(result.returncode)], "stdout": stdout.splitlines()}
            return state | self.observe(workflow), said, log
        finally:
            self.shell(workflow.teardown)

    def reset(self, workflow):
        for folder in (self.env.home, self.remotes, self.scratch):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        self.work.mkdir(parents=True)
        self.variables = self.env.environ | {"SSL_CERT_FILE": CA_BUNDLE}
        self.variables |= {name: self.expand(value) for name, value in workflow.env.items()}
        put(
            self.env.home / ".gitconfig",
            "[user]\nname = Dev\nemail = dev@example.com\n[init]\ndefaultBranch = main\n",
        )
        put(self.env.home / ".config/sandbox/config.toml", self.expand(SANDBOX_CONFIG))
        for folder, files in ((self.env.home, workflow.settings), (self.work, workflow.files)):
            for name, text in files.items():
                put(folder / name, self.expand(text), 0o755 if text.startswith("#!") else 0o644)
        result = self.shell("set -e\n" + workflow.setup)
        assert result.returncode == 0, f"the set-up failed:\n{result.stdout}"
        for server in self.servers:
            server.requests.clear()

    def observe(self, workflow):
        asked = {f"{each['method']} {s.url}{each['path']}" for s in self.servers for each in s.requests}
        state = {"requests": [] if workflow.downloads_again else sorted(asked), "files": [], "git": []}
        for folder, folders, names in self.work.walk():
            if ".git" in folders + names:
                lines = self.shell(GIT_STATE, folder).stdout.splitlines()
                state["git"] += [f"{folder.name}: {line}" for line in lines]
            folders[:] = sorted(set(folders) - {".git", "__pycache__"})
            state["files"] += [self.describe(folder / name, workflow) for name in folders + sorted(names)]
        pushed = 'for r in *.git; do echo "$r"; git -C "$r" for-each-ref; done; ls lfs'
        state["servers"] = self.shell(pushed, self.remotes).stdout.splitlines()
        state["check"] = self.shell(workflow.check).stdout.splitlines()
        return state

    def describe(self, path, workflow):
        name, content = str(path.relative_to(self.work)), ""
        if path.is_symlink():
            content = path.readlink()
        elif path.is_file() and not any(fnmatch(name, glob) for glob in workflow.volatile):
            content = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        return f"{name} {path.lstat().st_mode:o} {content}"

    def expand(self, text):
        for name, value in (self.places() | self.env.environ).items():
            text = re.sub(rf"\${name}\b", value, text)
        return text

    def places(self):
        return {
            "TOOLS": str(TOOLS),
            "REMOTES": str(self.remotes),
            "SCRATCH": str(self.scratch),
            "KEPT": str(self.env.root),
            "SECRET": SECRET,
        }

    def shell(self, script, cwd=None):
        """Run a script outside, with stderr among its output."""
        argv = ["bash", "-c", f"exec 2>&1\n{DATES}{script}"]
        return self.run(argv, cwd or self.work, self.places())

    def run(self, argv, cwd, more=()):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace"}
        return subprocess.run(argv, cwd=cwd, env=self.variables | dict(more), timeout=150, **options)


if __name__ == "__main__":
    machine = Machine(Path(sys.argv[1]))
    for line in sys.stdin:
        try:
            [chosen] = [workflow for workflow in load() if workflow.id == line.strip()]
            answer = machine.faults(chosen)
        except Exception:
            answer = [traceback.format_exc()]
        print(json.dumps(answer), flush=True)
