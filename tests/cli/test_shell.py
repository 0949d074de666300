"""The prompt, history and editor of `sandbox shell`."""

import shutil

import pytest
from support.env import SECRET, ok, put
from support.named import Named

SHELLS = ["bash", "zsh"]


def session(env, *lines, flags=()):
    """Type these into a new shell, and return all that it showed."""
    terminal = env.terminal("shell", *(flags if "--in" in flags else (*env.flags, *flags)))
    for line in (*lines, "exit 0"):
        terminal.expect("(sandbox) [")
        terminal.type(f"{line}\n")
        terminal.expect("\n")
    assert terminal.wait() == 0, terminal.screen
    return terminal.screen


def use(env, shell):
    env.environ["SHELL"] = shutil.which(shell)


@pytest.mark.parametrize("flags", [[], ["--keep-home"], ["--name", "dev"], ["--review"]], ids=str)
@pytest.mark.parametrize("shell", SHELLS)
def test_history_lasts_from_one_shell_to_the_next_and_is_not_the_hosts(env, shell, flags):
    use(env, shell)
    put(env.home / f".{shell}_history", "typed outside\n")
    assert "sandbox:" not in session(env, ": first", flags=flags).replace("sandbox: no changes", "")
    session(env, ": second", flags=flags)
    screen = session(env, "fc -l 1", flags=flags)
    assert screen.count(": first") == screen.count(": second") == 1 and "outside" not in screen


def test_history_and_the_prompt_work_on_every_backend(backend_env):
    assert "(sandbox) [in place] ~/project " in session(backend_env, ": first")
    assert ": first" in session(backend_env, "history")


def test_a_granted_home_does_not_bring_the_hosts_history(env):
    put(env.home / ".bash_history", "typed outside\n")
    put(env.home / ".bashrc", "HISTFILE=~/.bash_history; PS1='mine> '")
    screen = session(env, "history", flags=["--read", env.home])
    assert "(sandbox) [in place] mine> " in screen and "outside" not in screen


def test_a_plain_command_can_neither_read_nor_plant_history(env):
    session(env, ": first")
    assert "first" not in env.attempt("cat ~/.*history*; echo planted > ~/.sandbox_history.bash")
    screen = session(env, "history")
    assert ": first" in screen and "planted" not in screen


def test_another_project_gets_none_of_the_history_even_at_the_same_path(env):
    session(env, ": first")
    assert ": first" not in session(env, "history", flags=["-C", put(env.home / "other/a", "").parent])
    env.work.rename(env.home / "moved")
    env.work.mkdir()
    assert ": first" not in session(env, "history")


@pytest.mark.parametrize("plant", ["ln -s ~/.ssh/id_ed25519", "mkfifo", "mkdir", "truncate -s 1G"])
def test_history_is_taken_only_from_a_small_regular_file(env, plant):
    session(env, ": first")
    ok(env.cli("shell", input=f"rm ~/.sandbox_history.bash; {plant} ~/.sandbox_history.bash"))
    screen = session(env, "history")
    assert ": first" in screen and SECRET not in screen


def test_two_shells_at_once_both_keep_their_history(env):
    first = env.terminal("shell")
    first.expect("(sandbox)")
    session(env, ": second")
    first.type(": first\nexit\n")
    assert first.wait() == 0
    screen = session(env, "history")
    assert ": first" in screen and ": second" in screen


def test_stored_history_is_cut_to_its_latest_lines(env):
    ok(env.cli("shell", input="seq 200000 > ~/.sandbox_history.bash"))
    lines = ok(env.cli("shell", input="cat ~/.sandbox_history.bash")).split()
    assert 1000 < len(lines) < 50000 and lines == list(map(str, range(200001 - len(lines), 200001)))


@pytest.mark.parametrize("shell", [*SHELLS, "dash"])
def test_the_prompt_shows_the_mode_and_follows_the_folder(env, shell):
    use(env, shell)
    screen = session(env, "cd /usr/lib", flags=["--read-only"])
    assert "(sandbox) [read-only] /usr/lib " in screen


def test_a_named_shell_shows_that_it_is_read_only(env):
    assert "(sandbox) [dev, read-only] " in session(env, flags=["--name", "dev", "--read-only"])


def test_a_joined_shell_shows_the_name_and_has_that_sandboxs_history(backend_env):
    Named(backend_env).up("--review")
    assert "(sandbox) [dev, review] ~/project " in session(backend_env, ": first", flags=["--in", "dev"])
    assert ": first" in session(backend_env, "history", flags=["--in", "dev"])


@pytest.mark.parametrize("shell", SHELLS)
def test_a_kept_homes_start_up_file_runs_and_keeps_the_mark(env, shell):
    use(env, shell)
    ok(env.sh(f"""echo "PS1='mine> '" > ~/.{shell}rc""", ["--keep-home"]))
    screen = session(env, "ls -A /tmp", flags=["--keep-home"])
    assert "(sandbox) [in place] mine> " in screen and "sandbox-shell" not in screen


@pytest.mark.parametrize("editor", ["", "no-such-editor", "code --wait", "cat"])
def test_the_editor_is_one_that_works_on_a_terminal_inside(backend_env, editor):
    for name in ("code", "nano"):
        put(backend_env.home / f".local/bin/{name}", "#!/bin/sh\n", 0o755)
    backend_env.environ |= {"EDITOR": editor, "VISUAL": editor}
    output = ok(backend_env.cli("shell", *backend_env.flags, input='echo "${VISUAL:-$EDITOR}"'))
    assert output == ("cat\n" if editor == "cat" else "nano\n")
