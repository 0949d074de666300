"""What remembering earlier runs adds to start-up time."""

import os
from collections.abc import Iterator
from pathlib import Path

from bench.harness import SANDBOX, Harness
from bench.rows import Row
from sandbox.policy import taint_store

# The top of each installation, with the settings and keys that lie beside its parts.
_TOOLCHAINS = {
    "miniconda3": (
        "bin/python condabin/conda sbin/a lib/a include/a share/a compiler_compat/ld ssl/cacert.pem ssl/openssl.cnf "
        "etc/profile.d/conda.sh conda-meta/a.json conda-meta/history pkgs/urls.txt .condarc"
    ),
    "node": "bin/node lib/node_modules/a include/a share/a etc/npmrc",
    "maven": "bin/mvn boot/plexus-classworlds-2.jar conf/logging/a lib/a.jar conf/settings.xml",
    ".cargo": "bin/cargo credentials.toml",
}


def measure(harness: Harness) -> Iterator[Row]:
    count, full = harness.size(10_000, 20), {"XDG_STATE_HOME": str(harness.root / "full")}
    project = _project(harness)
    os.environ.update(full)
    for number in range(count):
        past = f"{harness.home}/past/{number}"
        taint_store.end_periods(taint_store.begin_periods([past, str(project)]))
        taint_store.add_guards({("dotenv", f"{past}/.env"): "", ("config", f"{past}/sandbox.toml"): ""})
    del os.environ["XDG_STATE_HOME"]

    harness.warm_up()
    ours = [SANDBOX, "exec", "--", "true"]
    places = {
        "an empty folder": (harness.work, {}),
        "a project": (project, {}),
        "an empty folder with four toolchains": (harness.work, {"PATH": _toolchains(harness)}),
    }
    for place, (folder, env) in places.items():
        for start, warm, rounds in (("warm", "1", 150), ("cold", "0", 40)):
            trials = {
                "none": harness.timed(ours, folder, SANDBOX_WARM=warm, **env),
                "full": harness.timed(ours, folder, SANDBOX_WARM=warm, **env, **full),
            }
            if harness.baseline:
                state = str(harness.root / "baseline")
                theirs = [harness.baseline, *ours[1:]]
                trials["baseline"] = harness.timed(
                    theirs, folder, SANDBOX_WARM=warm, XDG_STATE_HOME=state, **env
                )
            ms = harness.medians(trials, rounds, pause=0.05)
            name = f"{start} in {place}, after {count:,} workspaces"
            if harness.baseline:
                yield Row(name, ms["full"], "the baseline", ms["baseline"], "ms", 1.05)
            yield Row(name, ms["full"], "after none", ms["none"], "ms", 1.05)


def _project(harness: Harness) -> Path:
    """A repository of 2,000 files, with a config and an untracked dotenv file."""
    project = harness.home / "repository"
    for number in range(harness.size(2000, 20)):
        path = project / f"src/{number // 20}/{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"x = {number}\n")
    (project / "sandbox.toml").write_text('network.deny = ["example.com"]\n')
    harness.run(["sh", "-ec", "git init -q; git add .; echo TOKEN=fake > .env"], project)
    return project


def _toolchains(harness: Harness) -> str:
    """A PATH with imitations of conda, Node, Maven and Cargo in the home folder."""
    for name, files in _TOOLCHAINS.items():
        for path in (harness.home / name / file for file in files.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o755)
    return ":".join([*(f"{harness.home}/{name}/bin" for name in _TOOLCHAINS), os.environ["PATH"]])
