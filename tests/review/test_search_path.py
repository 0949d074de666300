import os

from review.helpers import flags, under_review

ON_PATH = "your PATH leads to it, so your shell would run it"


def test_a_program_that_the_users_path_leads_to_is_flagged(env, monkeypatch):
    env.host("""mkdir -p bin real ~/.local/bin; ln -s real linked; echo old | tee bin/old bin/gone tool other
        chmod +x bin/* tool other; ln -s $PWD/tool ~/.local/bin/tool""")
    folders = [f"{env.work}/bin", f"{env.work}/linked", "relative", f"{env.work}/later/bin"]
    monkeypatch.setenv("PATH", ":".join([os.environ["PATH"], *folders]))
    script = """mkdir relative bin/sub; for f in bin/old bin/new bin/sub/a real/a relative/a tool other; do
            echo new > $f; chmod +x $f
        done
        ln -s ../other bin/link; ln -s real later; touch bin/README; rm bin/gone"""
    expected = ["bin/old", "bin/new", "bin/link", "real/a", "relative/a", "tool", "later"]
    assert flags(under_review(env.work, script)) == dict.fromkeys(expected, ON_PATH)


def test_the_path_of_the_shell_that_ran_it_counts_and_so_does_that_of_the_one_that_applies_it(
    env, monkeypatch
):
    plain = os.environ["PATH"]
    monkeypatch.setenv("PATH", f"{plain}:{env.work}/then")
    changes = under_review(env.work, "mkdir then now never; for f in *; do touch $f/a; chmod +x $f/a; done")
    monkeypatch.setenv("PATH", f"{plain}:{env.work}/now")
    assert sorted(changes.apply().held_back) == ["now/a", "then/a"]


def test_a_commit_cannot_smuggle_a_program_onto_the_path(env, monkeypatch):
    env.repo()
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{env.work}/bin")
    script = "mkdir bin; touch bin/ls; chmod +x bin/ls; git add bin; git commit -qm x; rm -r bin"
    assert "bin/ls (your PATH" in flags(under_review(env.work, script))[".git"]


def test_a_run_cannot_get_on_the_path_by_turning_a_symlink_into_a_folder(env, monkeypatch):
    env.host("mkdir -p real/bin; ln -s real venv")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{env.work}/venv/bin")
    changes = under_review(env.work, "rm venv; mkdir -p venv/bin; touch venv/bin/ls; chmod +x venv/bin/ls")
    assert flags(changes) == {"venv/bin/ls": ON_PATH}


def test_an_edit_is_flagged_once_the_user_has_made_the_file_a_program(env, monkeypatch):
    env.host("touch tool")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{env.work}")
    changes = under_review(env.work, "echo new > tool")
    assert flags(changes) == {}
    env.host("chmod +x tool")
    assert flags(changes) == {"tool": ON_PATH}


def test_a_symlink_above_a_folder_on_the_path_is_flagged(env, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{env.work}/a/bin")
    assert flags(under_review(env.work, "ln -s c a; ln -s c b")) == {"a": ON_PATH}
