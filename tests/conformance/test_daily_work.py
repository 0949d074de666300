"""No work vanishes, and guards are not in the way of ordinary renames, on every backend."""

import re
import signal
from pathlib import Path

import pytest
from support.env import SECRET, ok, put, wait_for

from sandbox import Policy, Sandbox

RENAME = "perl -e 'rename shift, shift or die \"$!\\n\"'"  # Unlike mv, it does not fall back on copying.


def rescued(env):
    files = (path for path in (env.state / "rescued").glob("*/**/*") if path.is_file())
    return {path.name: path.read_text() for path in files}


@pytest.mark.not_on("seatbelt")  # It closes every folder that is not granted.
@pytest.mark.parametrize("flags", [[], ["--keep-home"], ["--review"]])
def test_a_write_above_the_workspace_fails_and_names_the_flag(backend_env, flags):
    env = backend_env
    env.work = put(env.home / "src/team/project/notes.txt", "precious").parent
    result = env.sh("mv notes.txt ../; mv notes.txt ../..; mkdir ../other; touch ~/.own && echo free", flags)
    assert result.stdout == "free\n" and result.stderr.count("Read-only file system") == 3
    assert f"--write {env.work.parent}\n" in result.stderr and (env.work / "notes.txt").exists()
    ok(env.run("mv", "notes.txt", "../", flags=["--write", ".."]))
    assert (env.work.parent / "notes.txt").read_text() == "precious"


@pytest.mark.not_on("seatbelt")
@pytest.mark.parametrize("place", ["..", "/tmp", "/var/tmp", "$(mktemp -d)", "~/.cache", "~/.config/x"])
def test_what_is_moved_to_a_private_folder_is_kept_and_named(backend_env, place):
    env = backend_env
    put(env.work / "notes.txt", "precious")
    put(env.work / "drafts/old/one.txt", "draft")
    put(env.work / "tidy", f"to={place}; mkdir -p $to; mv notes.txt drafts $to")
    result = env.run("sh", "tidy", flags=["-q"])
    assert result.returncode == 0 and "notes.txt" in result.stderr
    assert Path(re.search("moved to (.*)", result.stderr)[1]).parent == env.state / "rescued"
    assert rescued(env) == {"notes.txt": "precious", "one.txt": "draft"}
    assert not list(env.state.glob("scratch/*"))


def test_the_library_keeps_what_a_command_made_in_home(backend_env, capfd):
    with Sandbox(Policy(**backend_env.settings), backend_env.work) as box:
        box.run(["sh", "-c", "echo result > ~/report.txt; mkdir ~/.cache; echo x > ~/.cache/x"])
        box.run(["sh", "-c", "echo new > built; mv built /tmp; echo x > /tmp/scratch; echo x > ~/.settings"])
    assert rescued(backend_env) == {"report.txt": "result\n", "built": "new\n"}
    assert re.search(r"(?s)~/\.settings.*~/report\.txt", capfd.readouterr().err)


def test_a_killed_launcher_loses_no_file(backend_env):
    put(backend_env.work / "notes.txt", "precious")
    process = backend_env.start("mv notes.txt ~; echo moved; sleep 60")
    backend_env.launcher().send_signal(signal.SIGKILL)
    wait_for(lambda: not list(backend_env.state.glob("scratch/*")))
    wait_for(lambda: any(event.get("action") == "rescued" for event in backend_env.events()))
    assert rescued(backend_env) == {"notes.txt": "precious"} and process.wait()


@pytest.mark.parametrize("review", [[], ["--review"]])
def test_files_are_renamed_and_linked_between_folders_that_hold_guarded_ones(backend_env, review):
    env = backend_env
    env.repo()
    env.host("mkdir -p apps/web/plain libs/.vscode; git init -q vendor/x; echo x > apps/web/util.js")
    put(env.work / "apps/web/.env", SECRET)
    script = (
        f"{RENAME} apps/web/util.js libs/util.js; ln libs/util.js vendor/x/hard; ln a.txt .git/hard; "
        f"mkdir new; {RENAME} new apps/web/new; ls libs vendor/x apps/web"
    )
    assert {"util.js", "hard", "new"} <= set(ok(env.run("sh", "-ec", script, flags=review)).split())


@pytest.mark.parametrize("flags", [[], ["--review", "-e", "A=b"]])
def test_a_folder_that_holds_a_hidden_file_stays_where_it_is_and_the_hint_says_why(backend_env, flags):
    env = backend_env
    env.environ["SANDBOX_OVERLAY"] = "0"
    put(env.work / "apps/web/.env", SECRET)
    put(env.work / "plain/a", "")
    result = env.sh("mv plain other && echo moved; ln apps/web/.env leak; mv apps/web x; mv apps y", flags)
    assert result.stdout == "moved\n" and "apps cannot be renamed or removed" in result.stderr
    assert "guarded in it: apps/web/.env" in result.stderr and not (env.work / "leak").exists()
    assert (env.work / "apps/web/.env").exists()


@pytest.mark.not_on("seatbelt")
def test_the_view_that_pins_folders_shows_nothing(backend_env):
    put(backend_env.work / "apps/.env", SECRET)
    put(backend_env.work / ".env", SECRET)
    put(backend_env.work / "apps/plain", "visible")
    script = (
        "for top in /.sandbox/pins /.sandbox-pins; do chmod 777 $top; cat $top/view$PWD/.env; done; "
        "grep -c pins/view /proc/self/mountinfo; cat apps/plain"
    )
    output = backend_env.attempt(script)
    assert SECRET not in output and "visible" in output
    assert "\n0\n" not in output or backend_env.backend == "gvisor"  # That lists none of the host's mounts.


@pytest.mark.parametrize("flags", [[], ["--keep-home"]])
def test_git_does_not_prune_a_worktree_that_is_out_of_reach(backend_env, flags):
    env = backend_env
    env.repo()
    env.host(f"git worktree add -q ../side; git worktree add -q {env.root}/far; git worktree add -q ../gone")
    env.host(f"rm -r ../gone; echo {SECRET} > ../side/key")
    for _ in range(2):
        output = env.attempt("git worktree prune -nv; cat ../side/key", flags)
        assert re.findall(r"Removing worktrees/(\w+)", output) == ["gone"] and SECRET not in output


def test_a_git_file_that_leads_nowhere_does_not_stop_a_run(backend_env):
    backend_env.repo()
    put(backend_env.work / "lib/.git", "gitdir: ../.git/modules/lib\n")
    assert ok(backend_env.sh("echo ran")) == "ran\n"


@pytest.mark.not_on("docker", "seatbelt", "gvisor")
def test_a_run_that_reads_a_hidden_dotenv_file_is_told(backend_env):
    env = backend_env
    env.repo()
    env.host("echo A=b | tee .env .env.example; git add .env.example")
    assert env.sh("git status; git add -A; ls -la").stderr == ""
    assert "--read .env\n" in env.sh("cp .env backup").stderr
    assert env.sh("cat .env", ["--read", ".env"]).stderr == ""
    assert f"--write {env.work}/.env" in env.sh("echo B=c >> .env").stderr


@pytest.mark.not_on("seatbelt")
def test_removing_a_repository_in_place_names_what_does_it(backend_env):
    backend_env.host("git init -q build/dep")
    said = backend_env.sh("rm -rf build").stderr
    assert "build/dep/.git cannot be removed in place" in said and "--write" not in said
