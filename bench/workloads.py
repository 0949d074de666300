"""Everyday work from start to end, beside the same command with no sandbox. TLS is inspected."""

import shutil
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from pathlib import Path

from bench.harness import SANDBOX, Argv, Harness, milliseconds
from bench.rows import Row


def measure(harness: Harness) -> Iterator[Row]:
    harness.warm_up()
    online, trusted = harness.online(False), str(harness.work / "ca.pem")
    outside = dict.fromkeys(("GIT_SSL_CAINFO", "PIP_CERT", "SSL_CERT_FILE"), trusted)

    def compare(name: str, before: Argv, argv: Argv, folder: Path, target: float | None = 1.15) -> Row:
        def trial(command: Argv, **env: str) -> float:
            shutil.rmtree(folder / "out", ignore_errors=True)
            return milliseconds(lambda: harness.run(command, folder, **env))

        trials = {"ours": lambda: trial([*before, *argv]), "plain": lambda: trial(argv, **outside)}
        ms = harness.medians(trials, 5, pause=0.1)
        return Row(name, ms["ours"], "no sandbox", ms["plain"], "ms", target)

    files = _publish_repository(harness)
    clone = ["git", "clone", "-q", f"{harness.origin}/project.git", "out"]
    yield compare(f"`git clone` of {files:,} files", online, clone, harness.work)

    names = _publish_packages(harness)
    options = ["-q", "--no-cache-dir", "--prefix", "out", "--index-url", f"{harness.origin}/simple", *names]
    pip = ["python3", "-m", "pip", "install", "--disable-pip-version-check", *options]
    yield compare(f"`pip install` of {len(names)} small packages", online, pip, harness.work)
    if (uv := Path(sys.executable).with_name("uv")).exists():
        argv = [shutil.copy(uv, harness.work), "pip", "install", *options]
        yield compare("the same with `uv`", online, argv, harness.work, None)

    project = harness.c_project("c", functions=20)
    yield compare("a C build, with `-j2`", [SANDBOX, "exec", "--"], ["make", "-sBj2"], project)


def _publish_repository(harness: Harness) -> int:
    """Python's own library as one pack, which nginx serves by git's dumb protocol. Returns the number of files."""
    library, tree = Path(sysconfig.get_path("stdlib")), harness.root / "tree"
    sources = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    chosen = [(copy, path) for copy in range(9) for path in sources][: harness.size(5000, 20)]
    for copy, path in chosen:
        (target := tree / str(copy) / path.relative_to(library)).parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(b"# %d\n%s" % (copy, path.read_bytes()))
    git = ["git", "-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "maintenance.auto=0"]
    for words in ("init -q", "add .", "commit -qm all", "repack -adq", "update-server-info"):
        harness.run([*git, *words.split()], tree)
    (tree / ".git").rename(harness.site / "project.git")
    return len(chosen)


def _publish_packages(harness: Harness) -> list[str]:
    names = [f"package{number}" for number in range(harness.size(200, 3))]
    for name in names:
        (folder := harness.site / "simple" / name).mkdir(parents=True)
        files = {f"{name}/module{number}.py": f"value = {number}\n" * 200 for number in range(5)}
        info = f"{name}-1.0.dist-info"
        files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
        files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
        with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)
    return names
