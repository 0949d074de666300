import base64
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.env import SECRET, ok, put

GENERATED = "cat /.sandbox/git?*; env"
COMMIT_ALL = "git add -A; git commit -qm next; git ls-files"


def configure(env, text):
    with (env.home / ".gitconfig").open("a", newline="") as file:
        file.write(text)


def same(env, script, flags=()):
    """The script's output, which is the same inside as outside, and comes with no notice."""
    result = env.sh(script, flags)
    assert (ok(result), result.stderr) == (env.host(script), "")
    return result.stdout


def test_every_source_of_settings_counts_in_gits_order(env):
    env.repo()
    system = put(env.root / "system", "[alias]\na = system\nb = system\n")
    put(env.home / ".config/git/config", "\ufeff[ALIAS]\r\nB = xdg\r\nc = xdg\r\n")
    put(env.home / "more", "[alias]\nd = included\ne = included\n")
    configure(env, "[alias]\nc = home\nd = home\n[include]\npath = more\n")
    env.host("git config alias.e own; git config alias.f own")
    env.environ |= {"GIT_CONFIG_SYSTEM": str(system), "GIT_CONFIG_PARAMETERS": "'alias.g'='it'\\''s'"}
    env.environ |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "Alias.F", "GIT_CONFIG_VALUE_0": "count"}
    script = "for name in a b c d e f g; do git config alias.$name || echo none; done"
    assert same(env, script).split() == ["system", "xdg", "home", "included", "own", "count", "it's"]
    env.environ |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": str(env.home / "more")}
    assert same(env, script).split()[:4] == ["none", "none", "none", "included"]


def test_conditional_includes_hold_for_each_repository_and_branch(env):
    env.repo()
    env.host("git init -q inner; git -C inner remote add origin https://example.com/team/x")
    env.host("git worktree add -q ../linked")
    conditions = {
        "a": "gitdir:~/project/",
        "b": "gitdir/i:INNER/",
        "c": "onbranch:topic/",
        "d": "hasconfig:remote.*.url:https://example.com/team/**",
        "e": "gitdir:./project/.git",
        "f": "gitdir:~/elsewhere/",
    }
    for name, condition in conditions.items():
        put(env.home / name, f"[alias]\n{name} = value-{name}\n")
        configure(env, f'[includeIf "{condition}"]\npath = ~/{name}\n')
    show = "git config --name-only --get-regexp ^alias | cut -c7 | tr -d '\\n'; echo"
    script = f"{show}; (cd inner; {show}); git switch -qC topic/x; {show}; git switch -q main"
    assert same(env, script).split() == ["ae", "abd", "ace"]
    assert "value-f" not in ok(env.sh(GENERATED))
    env.work = env.home / "linked"
    assert same(env, show) == "a\n"


def test_a_condition_holds_for_the_symlink_by_which_the_user_came(env):
    env.repo()
    (env.home / "job").symlink_to(env.work)
    put(env.home / "job.config", "[user]\nemail = job@example.test\n")
    configure(env, '[includeIf "gitdir:~/job/"]\npath = job.config\n')
    env.work = env.home / "job"
    env.environ["PWD"] = str(env.work)
    assert same(env, "git config user.email") == "job@example.test\n"


def test_no_credential_enters_and_a_mirror_stays_a_mirror(env):
    configure(
        env,
        f"""[http]\nextraHeader = Authorization: Basic {SECRET}\nproxy = http://me:{SECRET}@example.com
        [credential]\nhelper = !echo {SECRET}\n[github]\ntoken = {SECRET}\n[sendemail]\nsmtpPass = {SECRET}
        [url "https://{SECRET}@mirror.example.com/"]\ninsteadOf = https://example.com/
        [url "ssh://git@example.com/"]\ninsteadOf = ex:
        [alias]\nci = !curl -H 'Authorization: Bearer {SECRET}' example.com\nup = !API_TOKEN={SECRET} upload
        login = !curl -u me:{SECRET} example.com\npub = push https://me:{SECRET}@example.com
        fine = !curl -H \\"Authorization: Bearer $TOKEN\\" example.com\nscan = secrets --scan
        [filter "x"]\nclean = openssl enc -k {SECRET}\n[push]\npushOption = token={SECRET}\n""",
    )
    assert SECRET not in ok(env.sh(GENERATED))
    script = (
        "git ls-remote --get-url https://example.com/a; git ls-remote --get-url ex:a; git config alias.scan"
    )
    result = env.sh(script + "; git config alias.fine > /dev/null && git ci")
    assert result.stdout == "https://mirror.example.com/a\nssh://git@example.com/a\nsecrets --scan\n"
    assert "without alias.ci" in result.stderr
    assert "without push.pushoption" in result.stderr


def test_a_pager_or_an_editor_is_named_only_if_it_can_run(env):
    put(env.home / "private/pager", "#!/bin/sh\n", 0o755)
    put(env.home / ".local/bin/code", "#!/bin/sh\n", 0o755)
    configure(
        env, "[core]\npager = ~/private/pager\neditor = code --wait\n[pager]\nlog = head -1\ntag = no\n"
    )
    env.environ |= {"GIT_SEQUENCE_EDITOR": ":", "GIT_PAGER": "absent-pager", "GIT_LFS_SKIP_SMUDGE": "1"}
    script = (
        "git config --get-regexp 'pager|editor'; echo $GIT_SEQUENCE_EDITOR $GIT_PAGER $GIT_LFS_SKIP_SMUDGE"
    )
    assert ok(env.sh(script)) == "pager.log head -1\npager.tag no\n: 1\n"


def test_the_private_homes_own_config_overrides_the_copy(env):
    assert ok(env.sh("git config --global user.name Other; git config user.name")) == "Other\n"


@pytest.mark.parametrize("named_by", ["default", "user", "repository", "granted config", "include"])
def test_the_users_ignore_file_holds_together_with_masked_dotenv_files(env, named_by):
    env.repo()
    put(env.home / (".config/git/ignore" if named_by == "default" else "my-ignore"), "\ufeff*.private")
    put(env.home / "extra", "[core]\nexcludesFile = ~/my-ignore\n")
    setting = {
        "default": "user.name Test",
        "repository": "core.excludesFile '~/my-ignore'",
        "include": "include.path '~/extra'",
    }
    env.host("git config " + setting.get(named_by, "--global core.excludesFile '~/my-ignore'"))
    flags = ["--read", env.home / ".gitconfig"] if named_by == "granted config" else []
    env.host("touch notes.private b.txt")
    assert same(env, "git status --short", flags) == "?? b.txt\n"
    put(env.work / ".env", SECRET)
    assert ok(env.sh(COMMIT_ALL, flags)).split() == ["a.txt", "b.txt"]


def test_attributes_and_a_message_template_are_copied(env):
    env.repo()
    put(env.home / ".config/git/attributes", "*.txt text eol=crlf\n")
    put(env.home / "message", "from the template\n")
    configure(env, "[commit]\ntemplate = ~/message\n")
    script = "git check-attr eol a.txt; GIT_EDITOR='head -1' git commit --allow-empty 2> /dev/null || true"
    assert same(env, script) == "a.txt: eol: crlf\nfrom the template\n"


@pytest.mark.parametrize("name", [".ssh/id_ed25519", "link-ignore"])
def test_a_repositorys_config_gets_no_copy_of_a_secret(env, name):
    env.repo()
    (env.home / "link-ignore").symlink_to(".ssh/id_ed25519")
    env.host(f"git config core.excludesFile ~/{name}")
    result = env.sh(f"git status; {GENERATED}")
    assert SECRET not in ok(result)
    assert "a sandbox could have written the config that names it" in result.stderr


def test_a_hidden_config_gives_only_the_name(env):
    configure(env, "[alias]\nst = status\n")
    script = "git config user.name; git config alias.st || echo none"
    assert ok(env.sh(script, ["--hide", env.home / ".gitconfig"])) == "Test\nnone\n"
    env.host("git lfs install --skip-repo")
    assert "without the filters" in env.sh(script, ["--hide", env.home / ".gitconfig"]).stderr


def test_a_broken_config_is_named_when_git_runs(env):
    configure(env, "[core\n")
    assert env.sh("true").stderr == ""
    assert ".gitconfig has a syntax error" in env.sh("git init -q").stderr


@pytest.mark.parametrize("flags", [[], ["--review"]], ids=["in place", "review"])
def test_lfs_files_are_committed_as_pointers_and_pushed(env, flags):
    env.host(
        "git init -q --bare ../remote.git; git init -q -b main; git lfs install; git lfs track '*.bin';"
        "git remote add origin file://$HOME/remote.git; seq 9999 > a.bin; git add -A; git commit -qm first"
    )
    script = "seq 20000 > a.bin; git commit -qam next; git push -q origin main >&2; git status --short"
    result = env.sh(script, [*flags, "-q", "--write", env.home / "remote.git"])
    assert (ok(result), "sandbox:" in result.stderr) == ("", False), result.stderr
    if flags:
        assert "flagged" not in ok(env.cli("diff")).lower()
        ok(env.cli("apply"))
    assert env.host("git cat-file -p HEAD:a.bin").startswith("version https://git-lfs")
    assert env.host("git status --short; rm a.bin; git checkout -q a.bin; wc -l < a.bin") == "20000\n"
    assert env.host("git clone -q -b main file://$HOME/remote.git ../new; wc -l < ../new/a.bin") == "20000\n"


@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_a_filter_that_cannot_run_stops_the_commit(env, scope):
    env.repo()
    program = put(env.home / "private/scramble", "#!/bin/sh\ntr a-z n-za-m\n", 0o755)
    put(env.work / ".gitattributes", "*.key filter=x\n")
    env.host(f"git config {scope} filter.x.clean {program}; git config {scope} filter.x.required false")
    script = "echo plain > a.key; git add -A 2> /dev/null && git cat-file -p :a.key"
    result = env.sh(script)
    assert (result.returncode, result.stdout) == (128, "")
    assert "a filter that git runs on your files failed: x" in result.stderr
    assert same(env, script + "; rm a.key; git checkout -q a.key", ["--read", program]) == "cynva\n"


def test_a_merge_driver_that_cannot_run_stops_the_merge(env):
    program = put(env.home / "private/driver", "#!/bin/sh\n", 0o755)
    put(env.work / ".gitattributes", "*.txt merge=x\n")
    env.repo()
    env.host(
        f"git config --global merge.x.driver {program}; git switch -qc b; echo b >> a.txt; git commit -qam b"
    )
    env.host("git switch -q main; sed -i 1imain a.txt; git commit -qam main")
    assert ok(env.sh("git merge b >&2 || echo failed; git reset -q --hard")) == "failed\n"
    assert env.host("git log -1 --format=%s") == "main\n"
    ok(env.sh("git merge b", ["--read", program]))


def test_a_fetch_that_needs_a_password_gets_a_hint_that_works(env):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            expected = f"Basic {base64.b64encode(b'git:fake').decode()}"
            self.send_response(200 if self.headers["Authorization"] == expected else 401)
            self.send_header("WWW-Authenticate", "Basic")
            self.send_header("Content-Length", "0")
            self.end_headers()

    server = env.cleanup.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    env.cleanup.callback(server.shutdown)
    host = f"localhost:{server.server_port}"
    command, flags = f"ls-remote http://{host}/x", ["--allow", host, "-e", "TOKEN=fake"]
    cure = re.search(r"(git -c .*) \.\.\.", env.sh(f"git {command}", flags).stderr)[1]
    ok(env.sh(f"{cure} {command}", flags))


def test_a_config_that_a_run_made_a_symlink_is_not_followed(env):
    put(env.home / "private", f"[alias]\nx = {SECRET}\n")
    configure(env, "[include]\npath = project/shared\n")
    (env.work / "shared").symlink_to(env.home / "private")
    result = env.sh("git config --list")
    assert SECRET not in ok(result)
    assert "is a symlink that a sandbox could have made" in result.stderr


def test_a_users_config_in_the_workspace_gets_no_copy_of_a_secret(env):
    configure(env, "[include]\npath = project/shared\n")
    put(env.work / "shared", "[commit]\ntemplate = ~/.ssh/id_ed25519\n")
    assert SECRET not in ok(env.sh(GENERATED))


def test_a_bare_repository_that_came_with_a_clone_gets_no_file_of_the_host(env):
    put(env.home / "private/.gitmessage", SECRET)
    env.host("git init -q --bare tracked; git -C tracked config commit.template ~/private/.gitmessage")
    assert SECRET not in ok(env.sh(GENERATED))
    env.host("git init -q; git config commit.template ~/private/.gitmessage")
    assert SECRET in ok(env.sh(GENERATED))


def test_a_condition_with_a_login_and_a_hidden_ignore_file_are_named(env):
    env.repo()
    put(env.home / "work", "[user]\nemail = work@example.com\n")
    configure(env, '[includeIf "hasconfig:remote.*.url:https://me@example.com/**"]\npath = work\n')
    ignore = put(env.home / ".config/git/ignore", "private")
    said = env.run("git", "add", "-A", flags=["--hide", ignore]).stderr
    assert "a setting under [includeif]" in said and f"core.excludesfile, {ignore}" in said


@pytest.mark.parametrize(
    "setup",
    [
        "git clone -q --bare ../project repo.git; git -C repo.git worktree add -q ../main",
        "git init -q --separate-git-dir repo.git main",
    ],
)
def test_a_checkout_whose_git_folder_has_another_name_keeps_its_ignore_file(env, setup):
    env.repo()
    put(env.home / ".gitignore_work", "private\n")
    env.host(f"{setup}; git -C main config core.excludesFile ~/.gitignore_work; touch main/private")
    assert same(env, "git -C main status --short") == ""
