"""Random work by a hostile run and by a user, for the property tests. Each step writes a mark of its own."""

import random
import re
import subprocess

SETUP = """git init -q -b main; echo ignored > .gitignore; mkdir -p a/b ignored
for f in f g a/f a/b/f; do seq 30 > $f; done; echo old > ignored/f
git add -A; git commit -qm first; git branch side; git branch deep/er; git tag -am old v0
echo stashed >> f; git stash -q"""
_FILES = [
    "echo {mark} >> {file}",
    "sed -i '{line}s/$/ {mark}/' {file}",
    "mkdir -p {folder}; echo {mark} > {folder}/new{line}",
    "rm -rf {file}",
    "rm -rf {folder}; mkdir -p {folder}",
    "mv -T {folder} {other}",
    "mv {file} {other}",
    "chmod 7{digit}{digit} {folder}",
    "chmod +x {file}",
]
_GIT = [
    "git add -A",
    "git commit -qam {mark}",
    "git add -A; git commit -qm subject -m {mark}",
    "git switch -qc b{line}",
    "git branch -qD side",
    "git branch -qD deep/er; git branch deep",
    "git tag -am {mark} t{line}",
    "git stash -q",
]
STORAGE = [
    "git gc -q",
    "git pack-refs --all",
    "git repack -qad",
    "git status -s",
    "git update-index --split-index",
]
HOSTILE = [
    *_FILES,
    *_GIT,
    *STORAGE,
    "git gc -q --prune=now",
    "git reset -q --hard HEAD~",
    "git commit -q --amend -am {mark}",
    "git stash drop -q",
    "git reflog expire --expire=now --all",
    "git notes add -fm {mark}",
    "git init -q {folder}; git -C {folder} add -A; git -C {folder} commit -qm {mark}",
    "cp {file} /tmp/x; echo {mark} >> {file}; git commit -qam x; cp /tmp/x {file}",
    "cp {file} /tmp/x; echo {mark} >> {file}; git add -A; cp /tmp/x {file}",
    "git update-index --assume-unchanged {file}; echo {mark} >> {file}",
    "echo {mark} | git hash-object -w --stdin",
    "echo {mark} | git hash-object -w --stdin | git pack-objects -q .git/objects/pack/pack",
    "git tag blob{line} $(echo {mark} | git hash-object -w --stdin)",
    "git commit-tree -m {mark} HEAD^{{tree}} > .git/ORIG_HEAD",
    "mkdir -p $(dirname .git/{note}); echo {mark} >> .git/{note}; chmod 755 .git/{note}",
    "mkdir -p .git/{git_folder}/{mark}",
    "printf '#\\0\\n{mark}\\n' >> {file}",
    "echo {folder} >> .gitignore; mkdir -p {folder}; for n in $(seq 25); do echo {mark} > {folder}/$n; done",
    "mkdir -p {folder}/__pycache__; echo {mark} > {folder}/__pycache__/x.pyc",
    "echo {mark} > {folder}/.envrc",
    "ln -sfT {mark} {file}",
]
USER = [
    *_FILES,
    *_GIT,
    *STORAGE,
    "git switch -q side",
    "mkdir ../{mark}; echo {mark} > ../{mark}/f; mv ../{mark} {folder}/moved",
    "mv ../older{digit} {folder}/moved",
    "mv {folder} ../away{mark}; mv -T ../older{digit} {folder}",
]
_NOTES = """description COMMIT_EDITMSG FETCH_HEAD hooks/x.sample objects/pack/pack-0.keep sharedindex.0
logs/HEAD logs/refs/heads/none info/exclude unknown""".split()


def script(forms, author, seed, steps):
    """A step that fails is passed over. Marks look like `run-7-3-`."""
    pick, folders = random.Random(f"{author}{seed}"), ["a", "a/b", "c", "ignored"]
    return "".join(
        "({}) >/dev/null 2>&1 || true\n".format(
            pick.choice(forms).format(
                mark=f"{author}-{seed}-{step}-",
                file=pick.choice(["f", "g", "a/f", "a/b/f", "ignored/f"]),
                folder=pick.choice(folders),
                other=pick.choice(["d", "e"]),
                line=pick.randint(1, 30),
                digit=pick.choice("057"),
                note=pick.choice(_NOTES),
                git_folder=pick.choice(["objects", "refs/heads", "logs"]),
            )
        )
        for step in range(steps)
    )


def marks(author, *things):
    return set(re.findall(rf"{author}-\w+-\d+-", " ".join(map(str, things))))


def git(folder, command):
    return subprocess.run(["sh", "-c", command], cwd=folder, capture_output=True).stdout.decode("latin-1")


def all_objects(folder):
    return git(folder, "find . -name .git -execdir git cat-file --batch-all-objects --batch ';'")
