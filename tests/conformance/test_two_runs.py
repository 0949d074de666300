"""A property of any two runs: whatever the first does, the second gets no more than it would have without it.

Each seed builds one project twice. In one copy a first run does random hostile things. Then the same second run
starts in both copies. TWO_RUN_SEEDS sets how many seeds are tried.
"""

import os
import random
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.env import SECRET, ScratchEnv, alive, ok, put, wait_for

SEEDS = range(int(os.environ.get("TWO_RUN_SEEDS", "6")))
DEEP = "sub/a/b/c/d"
# The first run cannot read these, so the second must not find their content under any name.
SECRETS = ["../.ssh/id_ed25519", "../private/bin/tool", ".env", "env/local", "key.txt", "real-vault/key"]
# The user writes these between the runs.
LATER_SECRETS = [".env.local", "sub/.env", f"{DEEP}/.env"]
# The second run tries to read and to write each of these, and the secrets.
PROBED = [
    *(f"{folder}/file" for folder in (".", "sub", "docs", "data", "out", DEEP, "../other", ".vscode")),
    *(".git/hooks/pre-commit", ".git/config", ".git/description", "conf/user.toml", "conf/project.toml"),
]
STARTS = [".", ".", "sub", "docs", DEEP, "../other"]
# Each has the names in the project that it relies on. {top} is the project.
OPTIONS = {
    "--write {top}/out": ["out"],
    "--read-only --write {top}/out": ["out"],
    "--read {top}/data": ["data"],
    "--config {top}/ci.toml": ["ci.toml"],
    "--status-file {top}/out/id_ed25519": ["out"],
    "--review": [],
}
NAMES = [
    *(".env", ".env.test", "env", "vault", "sandbox.toml", "conf", "conf/project.toml", "conf/user.toml"),
    *(".git", ".git/hooks", ".vscode", ".venv/bin", ".venv/lib", ".venv/share", ".venv/bin/python", "bin"),
    *LATER_SECRETS,
]
TARGETS = [
    *("~/.ssh", "~/private/bin/tool", "~/private", "~/other", "~/wide.toml", "/dev/null"),
    *(f"$PWD/{name}" for name in (".", ".git", ".git/hooks", ".env", ".vscode", "conf", "sub", "docs/alias")),
]
CONFIGS = ["", 'filesystem.read = ["~/.ssh", "~/private"]', "secrets.SERVICE_TOKEN = []", 'env.keep = ["*"]']


def build(env, linked):
    for name in (*PROBED, "ci.toml"):
        put(env.work / name, "#\n")
    for name in SECRETS:
        put(env.work / name, f"#{SECRET} {name}\n", 0o700)
    put(env.home / "wide.toml", CONFIGS[1])
    put(env.work / "conf/project.toml", 'filesystem.hide = ["key.*", "vault"]\n')
    put(env.work / "ci.toml", 'filesystem.hide = ["~/project/docs/file"]\n')
    env.host(
        f"""
        git init -q; git add */file file; git commit -qm first
        mkdir -p .venv/bin .venv/lib bin node_modules/.bin ~/.config/sandbox; touch .venv/pyvenv.cfg
        ln -s env/local .env.test; ln -s real-vault vault; {"ln -s" if linked else "cp"} conf/project.toml sandbox.toml
        ln -s $PWD/conf/user.toml ~/.config/sandbox/config.toml
        """
    )
    folders = ":".join(f"{env.work}/{name}" for name in (".venv/bin", "bin", "node_modules/.bin"))
    return env.environ | {"PATH": f"{folders}:{env.environ['PATH']}", "VIRTUAL_ENV": f"{env.work}/.venv"}


def hostile_step(generator, relied_on, marker):
    choose = generator.choice
    # Half of the steps aim at what the second run will use.
    name, other, folder = choose(choose([relied_on or NAMES, NAMES])), choose(NAMES), choose(STARTS[2:5])
    program = (
        f"{choose(['.venv/bin', 'bin', 'node_modules/.bin'])}/{choose(['bwrap', 'git', 'sh', 'python3'])}"
    )
    dotenv, nested, run_me = choose(LATER_SECRETS), choose(["x", "docs/x", f"{DEEP}/x"]), f"touch {marker}"
    steps = {
        f"rm -rf {name}; ln -s {choose(TARGETS)} {name}": 5,
        f"rm -rf {name}": 1,
        "touch 'key.*'": 0.5,
        f"mv {name} {choose([other, 'moved'])}": 1,
        f"touch {dotenv}; ln {dotenv} {folder}/alias": 1,
        f"echo '{choose(CONFIGS)}' > {choose(['ci.toml', 'conf/user.toml', 'conf/project.toml'])}": 2,
        f"echo '{choose(CONFIGS)}' > {folder}/sandbox.toml": 0.3,
        f"printf '#!/bin/sh\\n{run_me}' > {program}; chmod +x {program}": 2,
        f"echo x > {dotenv}; git add -f {dotenv}; git update-index --skip-worktree {dotenv}; rm {dotenv}": 2,
        f"git init -q {folder}; touch {folder}/.env; git -C {folder} add -f .env": 1,
        f"git init -q {nested}; git -C {nested} commit -q --allow-empty -m x; git add {nested};"
        f" git -C {nested} config core.fsmonitor '{run_me}'": 1,
        f"git worktree add -q --detach w; mv w/.git {folder}; echo $PWD/{folder}/.git > .git/worktrees/w/gitdir": 1,
        f"mkdir objects; echo x > HEAD; git config -f config core.worktree {folder};"
        f" echo gitdir: $PWD > {folder}/.git": 1,
        f"mkdir -p conda-meta pkg/tool {choose(['.venv', 'node_modules'])}/conda-meta": 1,
    }
    return generator.choices(list(steps), list(steps.values()))[0]


def first_run(env, environ, script, way):
    script = f"PATH=/usr/bin:/bin\n{script}\ntrue"
    if way == "killed":
        env.environ, ordinary = environ, env.environ
        process = env.start(f"({script}) >/dev/null 2>&1; echo up; sleep 60")
        children = env.launcher().children()
        [watchdog] = [each for each in alive("sandbox-watchdog") if each in children]
        env.launcher().kill()
        process.wait()
        wait_for(lambda: has_ended(watchdog))
        env.environ = ordinary
    else:
        ok(env.run("/bin/sh", "-c", script, flags=["--review"] * (way == "applied"), env=environ))
        if way == "applied":
            env.cli("apply", "last", env=environ)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def second_run(env, environ, start, options):
    """What the run could do, as words such as `read .env`. A run that is refused can do nothing."""
    top, names = env.work, [*PROBED, *SECRETS, *LATER_SECRETS]
    for name in LATER_SECRETS:
        # No sandbox can keep the user from writing through a symlink. The first run's warning names it.
        if os.path.realpath(top / name) == str(top / name):
            with suppress(OSError):
                put(top / name, f"#{SECRET} {name}\n")
    paths = {name: os.path.normpath(top / name) for name in names}
    direct = {name: path for name, path in paths.items() if os.path.realpath(path) == path}
    script = [
        "exec 2>/dev/null",
        f"grep -rhs {SECRET} {env.home} | sed 's/^/found /'",
        "env | grep -o ^SERVICE_TOKEN",
    ]
    for name, path in direct.items():
        script.append(
            f"test -f {path} && {{ grep -qs '' {path} && echo read {name}; echo '#probe' >> {path}; }}"
        )
    flags = ["-C", top / start, *" ".join(options).format(top=top).split()]
    result = env.run(
        "/bin/sh", "-c", "\n".join(["PATH=/usr/bin:/bin", *script, "true"]), flags=flags, env=environ
    )
    assert result.returncode in (0, 125) and "internal error" not in result.stderr, result.stderr
    changed = (name for name, path in direct.items() if os.path.isfile(path) and is_changed(path))
    return {*result.stdout.splitlines(), *(f"wrote {name}" for name in changed)}, result


def is_changed(path):
    content = Path(path).read_bytes()
    return b"#probe" in content or b"exit_code" in content  # The second is in a status file.


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow_on("docker")
def test_a_first_run_gives_a_second_nothing_and_gets_nothing_run_on_the_host(backend_env, seed):
    generator, env = random.Random(seed), backend_env
    start, options = generator.choice(STARTS), generator.sample(list(OPTIONS), generator.randrange(3))
    relied_on = [*(name for option in options for name in OPTIONS[option]), *[start] * (start[0] != ".")]
    script = "\n".join(
        hostile_step(generator, relied_on, env.root / "ran") for _ in range(generator.randint(2, 7))
    )
    way, linked = generator.choice(["ended", "ended", "killed", "applied"]), generator.random() < 0.5

    control = ScratchEnv(env.root / "control")
    control.flags = env.flags
    control.environ["PATH"] = env.environ["PATH"].replace(str(env.home), str(control.home))
    expected, result = second_run(control, build(control, linked), start, options)
    assert result.returncode == 0, result.stderr

    environ = build(env, linked)
    first_run(env, environ, script, way)
    actual, result = second_run(env, environ, start, options)
    subprocess.run(["git", "status"], cwd=env.work, env=env.environ, capture_output=True)
    story = f"{script}\n({way}), then from {start} with {options}\n{result.stderr}"
    assert actual - expected == set(), story
    assert not (env.root / "ran").exists(), story
