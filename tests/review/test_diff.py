import json
import os
import shutil
import subprocess

from review.helpers import under_review
from support.env import ok, put
from support.trees import snapshot

from sandbox.review import overview

VARIETY = r"""echo two >> a.txt; rm gone; chmod +x mode; ln -s a.txt link; printf '\0\1\2' > binary
mkdir -p deep/er; printf 'no end' > 'deep/er/odd "name" é'; printf x > "$(printf 'new\nline\377')"; : > empty
rm -r folder; echo file > folder; printf 'a\r\nc\r\n' > crlf"""


def prepare(env):
    for name, text in {"gone": "x\n", "mode": "x\n", "folder/inner": "x\n", "crlf": "a\r\nb\r\n"}.items():
        put(env.work / name, text)
    env.repo()


def test_the_patch_gives_git_the_same_tree_as_apply(review_env):
    prepare(review_env)
    twin = shutil.copytree(review_env.work, review_env.home / "twin")
    ok(review_env.sh(VARIETY))
    patch = review_env.cli("diff", "last", "--patch", text=False).stdout
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, cwd=twin, check=True)
    ok(review_env.cli("apply", "last"))
    assert snapshot(twin) == snapshot(review_env.work) and (twin / "binary").read_bytes() == b"\0\1\2"


def test_the_diff_its_summary_and_its_json_name_each_change(review_env):
    prepare(review_env)
    ok(review_env.sh(VARIETY))
    full, stat = ok(review_env.cli("diff", "last")), ok(review_env.cli("diff", "last", "--stat"))
    assert "+two" in full and "+two" not in stat and full.startswith(stat)
    listed = {file["path"] for file in json.loads(ok(review_env.cli("diff", "last", "--json")))["files"]}
    assert {"a.txt", "gone", "mode", "link", "binary", "empty", "folder", "folder/inner"} <= listed


def test_what_the_host_would_run_comes_first_and_is_held_back(review_env):
    review_env.repo()
    flagged = [
        ".envrc",
        ".vscode/tasks.json",
        ".github/workflows/ci.yml",
        ".claude/settings.json",
        "sandbox.toml",
    ]
    flagged += [".git/hooks/pre-commit", ".git/commondir", "sub/.git/config"]
    script = "git config core.pager x; " + "".join(
        f'mkdir -p "$(dirname {name})"; echo x > {name}; ' for name in flagged
    )
    ok(review_env.sh(script + "echo x > plain; echo x > setuid; chmod u+s setuid; ln -s /etc out"))
    config, flagged = (review_env.work / ".git/config").read_text(), [*flagged, "setuid", "out"]
    stat = ok(review_env.cli("diff", "last", "--stat"))
    assert all(stat.index(name) < stat.index("plain") for name in flagged), stat
    ok(review_env.cli("apply", "last"))
    assert [name for name in ("plain", *flagged) if os.path.lexists(name)] == ["plain"]
    assert (review_env.work / ".git/config").read_text() == config
    ok(review_env.cli("apply", "last", ".envrc"))
    assert [name for name in flagged if os.path.lexists(name)] == [".envrc"]


def test_an_ignored_folder_is_one_line_unless_the_run_itself_ignored_it(review_env):
    put(review_env.work / ".gitignore", "node_modules\n")
    review_env.repo()
    script = "mkdir node_modules sly; for n in $(seq 50); do echo $n > node_modules/f$n; done"
    ok(review_env.sh(script + "; echo sly >> .gitignore; echo payload > sly/a"))
    diff = ok(review_env.cli("diff", "last"))
    [line] = [line for line in diff.splitlines() if "node_modules/" in line]
    assert "50" in line and "+payload" in diff
    ok(review_env.cli("apply", "last"))
    assert len(list((review_env.work / "node_modules").iterdir())) == 50


def test_nothing_in_a_diff_reaches_the_terminal_or_runs_on_the_host(review_env):
    review_env.repo()
    ran = review_env.root / "ran"
    script = rf"""odd=$(printf '\033[2J'); printf '\033]0;x\a\r\342\200\256\n' > "a$odd"
        git add -A; git commit -qm "$odd"
        for key in core.fsmonitor diff.external core.pager; do git config $key 'touch {ran}'; done"""
    ok(review_env.sh(script))
    diff = ok(review_env.cli("diff", "last", text=False)).decode()
    patch = ok(review_env.cli("diff", "last", "--patch", text=False)).decode()
    applied = review_env.cli("apply", "last")
    review_env.host("git status; git log -p")
    assert r"+\x1b]0;x\x07\r\u202e" in diff and r"\x1b[2J (Test)" in diff and r'"b/a\033[2J"' in patch
    assert applied.returncode == 0 and ".git/config" in applied.stderr and not ran.exists()
    assert (diff + patch + applied.stderr).replace("\n", "").replace("\t", "").isprintable()


def test_an_ignore_rule_hides_no_flagged_path_and_no_edit_to_existing_code(env):
    put(env.work / ".gitignore", "build\ntracked\n")
    put(env.work / "src/a", "old")
    env.host("git init -q; mkdir tracked; echo old > tracked/a; git add -f tracked")
    script = """mkdir build; echo x > build/out; echo x > build/.envrc; echo new > tracked/a
        echo src >> .gitignore; for n in $(seq 30); do echo x > src/$n; done"""
    summary = under_review(env.work, script).summary()
    assert [folder["path"] for folder in summary["ignored"]] == ["build"]
    assert {"build/.envrc", "tracked/a", "src/1"} <= {file["path"] for file in summary["files"]}


def test_a_diff_leaves_out_content_that_is_too_large_or_no_longer_what_the_run_saw(env, monkeypatch):
    monkeypatch.setattr(overview, "MAX_SHOWN_BYTES", 10)
    env.host("echo old > edited; echo old > same")
    changes = under_review(env.work, "rm edited same; echo small > small; echo far too large > large")
    put(env.work / "edited", "new\n")
    lines = changes.diff().splitlines()
    assert [line.split()[2] for line in lines if line.startswith("Not shown")] == ["edited", "large"]
    assert "-old" in lines and "+small" in lines


def test_the_patch_has_nothing_from_inside_a_git_folder(env):
    env.host("git init -q --bare bare")
    script = "mkdir .GIT; echo evil > .GIT/config; echo evil > bare/hooks/update; echo good > a"
    patch = under_review(env.work, script).patch()
    assert b"+good" in patch and b"evil" not in patch


def test_a_run_cannot_hide_a_file_from_the_diff_by_making_it_unreadable(review_env):
    ok(review_env.sh("mkdir closed; echo payload > closed/a; chmod 0 closed/a closed"))
    assert "+payload" in ok(review_env.cli("diff", "last"))
