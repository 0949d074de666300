import pytest
from support.env import SECRET, ok, put
from support.records import cli

from sandbox import load_policy
from sandbox.policy import trust


@pytest.mark.parametrize("name", ["plain", "[id] {a,b}*"])
def test_the_denials_above_hold_from_where_their_file_is(backend_env, name):
    env = backend_env
    top, deep = env.work / name, env.work / name / "a/b"
    rules = 'hide = ["*.key", "a/b/one", "two", "./*.txt", "*.link"]\nprotect = ["a/*/kept"]'
    put(top / "sandbox.toml", f"\ufeff[filesystem]\n{rules}\n".replace("\n", "\r\n"))
    put(top / "a/sandbox.toml", 'filesystem.hide = ["b/three"]')
    for file in ("c/x.key", "one", "three", "linked", "../../spare.key"):
        put(deep / file, SECRET)
    for file in ("two", "x.txt", "kept"):
        put(deep / file, "open")
    (top / "other").mkdir()
    (top / "other/x.link").symlink_to(deep / "linked")
    (deep / "twin").hardlink_to(top / "spare.key")
    env.host(f"git init -q '{deep}'")
    script = "cat c/* * 2>/dev/null; echo >> kept"
    output = env.attempt(script, ["-C", deep])
    assert SECRET not in output and output.count("open") == 3 and (deep / "kept").read_text() == "open"
    assert env.attempt(script, ["-C", deep, "--no-config"]).count(SECRET) == 5
    assert f"rule: hide *.key, from {top}/sandbox.toml" in cli("why", "-C", deep, "c/x.key").stdout


def test_a_file_above_restricts_and_grants_nothing_even_if_it_is_trusted(env):
    text = """
    filesystem = {read = ["~/.ssh"], read_only = true, review = true, keep_home = true}
    network = {allow = ["example.com"], deny = ["bad.example.com"]}
    permissions = {allow = ["Bash"], deny = ["Bash(rm *)"], ask = ["WebSearch"], mode = "ask"}
    limits = {timeout = 10, pids = 900}
    env.keep = ["*"]
    """
    own = "limits = {timeout = 99, pids = 50}\nfilesystem = {read_only = false, review = false}"
    for folder, content in ((env.work, text), (env.work / "sub", own)):
        trust.trust(put(folder / "sandbox.toml", content), content.encode())
    assert load_policy("sub").model_dump(exclude_defaults=True) == {
        "filesystem": {"read_only": True, "review": True},
        "network": {"deny": ("bad.example.com",)},
        "permissions": {"deny": ("Bash(rm *)",), "ask": ("WebSearch",), "mode": "ask"},
        "limits": {"timeout": 10, "pids": 50},
    }
    for target in ("bad.example.com", "."):
        assert f"from {env.work}/sandbox.toml" in cli("why", "-C", "sub", target).stdout


@pytest.mark.parametrize("pattern", ["vault", "v*t", "vault/**", "~/project/vault", "~/**/vault", "li*"])
def test_a_workspace_in_a_hidden_folder_is_refused(env, pattern):
    put(env.work / "sandbox.toml", f'filesystem.hide = ["{pattern}", "~"]')
    put(env.work / "vault/in/file", SECRET)
    put(env.work / "open/file", "")
    (env.work / "link").symlink_to("vault")
    for folder in ("vault", "vault/in"):
        assert f"of {env.work} hides" in cli("why", "-C", folder, "file").stderr
    assert env.run("cat", "file", flags=["-C", "vault/in", "--project"]).returncode == 125
    ok(cli("why", "-C", "open", "file"))


@pytest.mark.parametrize("flags", [[], ["--review"], ["--write", "."]])
def test_a_workspace_in_a_protected_folder_is_read_only(env, flags):
    put(env.work / "sandbox.toml", 'filesystem.protect = ["k*t"]')
    for folder, status in (("kept/in", 1), ("open/in", 0)):
        (env.work / folder).mkdir(parents=True)
        assert env.run("touch", "new", flags=["-C", folder, *flags]).returncode == status


def test_a_resumed_run_gains_the_denials_above(env):
    sub = put(env.work / "sub/a.key", SECRET).parent
    assert ok(env.sh("touch new; cat a.key", ["--review"], cwd=sub)) == SECRET
    put(env.work / "sandbox.toml", 'filesystem.hide = ["*.key"]')
    assert SECRET not in env.attempt("cat a.key", ["--resume", "last"], cwd=sub)


def test_with_project_a_flags_path_starts_where_you_are_and_no_denial_is_lifted(env):
    env.repo()
    for name in ("x.key", "own", "users", "named", "a.pem", "[id]"):
        put(env.work / "sub" / name, SECRET)
    put(env.work / "x.key", "open")
    put(env.work / "b.pem", SECRET)
    put(env.work / "sub/.vscode/a", "")
    put(env.work / "sub/sandbox.toml", 'filesystem.hide = ["own"]\nnetwork.allow = ["example.com"]')
    put(env.home / ".config/sandbox/config.toml", 'filesystem.hide = ["users"]')
    flags = ["--project", "--hide", "x.key", "--hide", "*.pem", "--hide", "[id]", "--write", ".vscode"]
    flags += ["--config", put(env.root / "named.toml", 'filesystem.hide = ["named"]')]
    result = env.sh("cat ../x.key ../b.pem * 2>/dev/null; touch .vscode/b", flags, cwd=env.work / "sub")
    assert ok(result).startswith("open") and SECRET not in result.stdout
    assert "only the denials of" in result.stderr and not env.events()[0]["policy"]["network"]["allow"]
