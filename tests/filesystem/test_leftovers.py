"""What counts as work in a run's private folders."""

import os
import subprocess
import sys

import pytest
from support.env import ok, put, wait_for
from support.records import cli

from sandbox.filesystem import leftovers


def rescued(env):
    top = env.state / "rescued"
    return sorted(os.path.join(*p.relative_to(top).parts[1:]) for p in top.glob("*/**/*") if p.is_file())


@pytest.mark.parametrize(
    "script",
    [
        "mkdir -p ~/.cache/pip ~/go/pkg/mod ~/empty/too; touch ~/.cache/pip/a ~/go/pkg/mod/b ~/.bash_history",
        "echo x > /tmp/log; cat /tmp/log",
        "echo y > $(mktemp); d=$(mktemp -d); echo x > $d/a; chmod +x $d/a; touch new",
        "cp -a . /tmp/build; cp -p a.txt ~/.cache; touch new",
        "mkdir /tmp/x; tar c . | tar x -C /tmp/x; rm a.txt",
        "cp -p /proc/self/exe /tmp/copy",
    ],
)
def test_caches_temporary_files_and_copies_go_without_a_word(env, script):
    put(env.work / "a.txt", "text")
    put(env.home / ".local/bin/tool", "", 0o755)
    result = env.sh(script.replace("~/.cache;", "/tmp;"), ["--read", put(env.home / "data/set/a", "")])
    assert (result.returncode, result.stderr, rescued(env)) == (0, "", [])


def test_a_tools_own_files_are_named_but_not_kept(env):
    result = env.sh("git config --global a.b c; mkdir -p ~/.local/lib/x; touch ~/.local/lib/x/y")
    assert "~/.gitconfig, ~/.local/lib\n" in result.stderr and "--keep-home" in result.stderr
    assert rescued(env) == []


def test_settings_beside_a_tools_caches_are_named(env):
    script = (
        "cd; mkdir -p .gradle/caches; touch .gradle/caches/a .zshrc; echo a | tee .bashrc .gradle/init.gradle"
    )
    assert "home: ~/.bashrc, ~/.gradle/init.gradle\n" in env.sh(script).stderr


@pytest.mark.parametrize(
    "script",
    [
        "mv part1 /tmp",
        "echo more >> part1; sleep 0.02; mv part1 /tmp",
        "sed -i s/id/no/ part1; sleep 0.02; mv part1 $(mktemp -d)",
    ],
)
def test_what_a_script_moves_is_kept_though_it_was_edited_or_is_like_another_file(env, script):
    env.host("for n in 1 2; do echo id=$n > part$n; done; touch -r part1 part2")
    put(env.work / "tidy", script)
    assert "part1" in env.run("sh", "tidy").stderr and rescued(env)[0].endswith("/part1")


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("for f in a; do echo more >> $f; mv $f /tmp/; done", "a"),
        ("cat a >/tmp/wip.patch; echo other > a", "wip.patch"),
        ("tar cf /tmp/a.tar --remove-files a", "a.tar"),
    ],
)
def test_what_a_line_of_shell_puts_in_tmp_is_kept_if_the_workspace_has_changed(env, script, name):
    put(env.work / "a", "text")
    assert f"/tmp/{name}" in env.sh(script).stderr and rescued(env) == [f"tmp/{name}"]


def test_what_a_person_saves_in_tmp_is_kept(env):
    result = env.cli("shell", input="echo x > /tmp/notes; echo y > $(mktemp)\n")
    assert "/tmp/notes" in result.stderr and rescued(env) == ["tmp/notes"]


def test_a_librarys_moves_are_remembered_after_a_kill(env):
    program = (
        "import os, sandbox\nbox = sandbox.Sandbox()\n"
        "box.run(['sh', '-c', 'echo x > /tmp/tmp1; mv /tmp/tmp1 /tmp/tmp2'])\nos.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=env.work, env=env.environ)
    wait_for(lambda: rescued(env) == ["tmp/tmp2"])


def test_a_cache_that_the_project_runs_from_is_named(env):
    script = "mkdir -p ~/.yarn/berry/cache; touch ~/.yarn/berry/cache/a.zip"
    assert env.sh(script).stderr == ""
    assert "home: ~/.yarn/berry/cache\n" in env.sh(f"{script} .pnp.cjs").stderr


def test_a_folder_that_was_moved_and_then_changed_is_kept_whole(env):
    put(env.work / "drafts/old", "old")
    put(env.work / "tidy", "mv drafts /tmp; echo new > /tmp/drafts/new")
    ok(env.run("sh", "tidy"))
    assert rescued(env) == ["tmp/drafts/new", "tmp/drafts/old"]


def test_what_is_moved_into_a_cache_or_a_layer_is_kept(env):
    for name in ("go/bin/old", ".cache/pip/x/y/old", "project/a", "project/b", "project/c"):
        put(env.home / name, name, 0o755)
    put(
        env.work / "tidy",
        "mv a ~/go/bin; mv b ~/.cache/pip/x/y; mv c ~/.cache/pip/x/y/old; chmod 700 ~/go/bin/old",
    )
    ok(env.sh("sh tidy; echo new > built; mv built ~/.cache", ["--host-caches"]))
    assert rescued(env) == [
        "home/.cache/built",
        "home/.cache/pip/x/y/b",
        "home/.cache/pip/x/y/old",
        "home/go/bin/a",
    ]


def test_a_rescued_repository_has_its_config_and_none_of_the_runs_hooks(env):
    env.repo()
    env.host("git remote add origin https://example.com/a")
    result = env.sh(
        "mkdir -p ~/a/b/c; cd ~/a/b/c; cp -a ~/project copy; cd copy; "
        "chmod u+w .git/hooks; echo evil > .git/hooks/pre-commit"
    )
    [copy] = env.state.glob("rescued/*/home/a/b/c/copy")
    assert "quarantined" in result.stderr and not (copy / ".git/hooks/pre-commit").exists()
    assert env.host(f"git -C {copy} remote") == "origin\n"


def test_a_rescued_symlink_leads_no_other_file_out(env):
    outside = put(env.root / "outside/file", "host").parent
    layers = {f"{env.home}/link/in": str(put(env.root / "layer/moved", "text").parent)}
    (home := env.root / "private").mkdir()
    (home / "link").symlink_to(outside)
    homes = {str(env.home): str(home)}
    private = leftovers.PrivateFolders(
        "run", str(env.home), homes, layers, [], {}, [], [["mv", "in/moved"]], 0
    )
    with pytest.raises(NotADirectoryError):
        leftovers.rescue(private)
    assert os.listdir(outside) == ["file"]


def test_an_output_that_the_command_line_sends_to_tmp_is_kept(env):
    put(env.work / "tool", 'echo result > "${1#--out=}"; echo scratch > /tmp/other')
    assert "/tmp/report" in env.run("sh", "tool", "--out=/tmp/report").stderr
    ok(env.sh("echo new > built; mv built /tmp/"))
    assert rescued(env) == ["tmp/built", "tmp/report"]


def test_a_tree_that_is_locked_deep_or_full_of_links_is_handled_and_nothing_outside_moves(env):
    outside = put(env.root / "outside/file", "host").parent
    deep = "python3 -c \"import os\nfor _ in range(1500): os.mkdir('界' * 9); os.chdir('界' * 9)\""
    script = (
        f"ln -s {outside} ~/go; ln -s {outside} ~/.cache; mkfifo ~/fifo; mkdir -p ~/locked/in ~/deep; "
        f"echo x > ~/locked/in/file; cd ~/deep; {deep}; chmod 0 ~/locked/in ~/locked /tmp ~"
    )
    result = env.sh(script)
    assert "~/deep, ~/go, ~/locked" in result.stderr and not list(env.state.glob("scratch/*"))
    assert (outside / "file").read_text() == "host"
    assert cli("prune", "--older-than", "0s").returncode == 0 and not list(env.state.glob("rescued/*"))
