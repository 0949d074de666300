"""What counts as work in a run's private folders."""

import os

import pytest
from support.env import ok, put
from support.records import cli

from sandbox.filesystem import leftovers


def rescued(env):
    top = env.state / "rescued"
    return sorted(os.path.join(*p.relative_to(top).parts[1:]) for p in top.glob("*/**/*") if p.is_file())


@pytest.mark.parametrize(
    "script",
    [
        "mkdir -p ~/.cache/pip ~/go/pkg/mod ~/empty/too; touch ~/.cache/pip/a ~/go/pkg/mod/b ~/.bash_history",
        "echo x > /tmp/log; echo y > $(mktemp); touch new",
        "cp -a . /tmp/build; cp -p a.txt ~/.cache; touch new",
        "tar cf /tmp/a.tar .; mkdir /tmp/x; tar xf /tmp/a.tar -C /tmp/x; rm a.txt",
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


def test_a_folder_that_was_moved_and_then_changed_is_kept_whole(env):
    put(env.work / "drafts/old", "old")
    put(env.work / "tidy", "mv drafts /tmp; echo new > /tmp/drafts/new")
    ok(env.run("sh", "tidy"))
    assert rescued(env) == ["tmp/drafts/new", "tmp/drafts/old"]


def test_what_is_moved_into_a_cache_or_a_layer_is_kept(env):
    for name in ("go/bin/old", ".cache/pip/old", "project/a", "project/b"):
        put(env.home / name, "text" * len(name), 0o755)
    put(env.work / "tidy", "mv a ~/go/bin; mv b ~/.cache/pip; chmod 700 ~/go/bin/old")
    ok(env.sh("sh tidy; echo new > built; mv built ~/.cache", ["--host-caches"]))
    assert rescued(env) == ["home/.cache/built", "home/.cache/pip/b", "home/go/bin/a"]


def test_a_rescued_repository_has_its_config_and_none_of_the_runs_hooks(env):
    env.repo()
    env.host("git remote add origin https://example.com/a")
    result = env.sh("cp -a . ~/copy; cd ~/copy; chmod u+w .git/hooks; echo evil > .git/hooks/pre-commit")
    [copy] = env.state.glob("rescued/*/home/copy")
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
        f"ln -s {outside} ~/.config; ln -s {outside} ~/.cache; mkfifo ~/fifo; mkdir -p ~/locked/in ~/deep; "
        f"echo x > ~/locked/in/file; cd ~/deep; {deep}; chmod 0 ~/locked/in ~/locked /tmp ~"
    )
    result = env.sh(script)
    assert "~/deep, ~/locked" in result.stderr and not list(env.state.glob("scratch/*"))
    assert (outside / "file").read_text() == "host"
    assert cli("prune", "--older-than", "0s").returncode == 0 and not list(env.state.glob("rescued/*"))
