import shutil

from support.env import ok, put
from support.named import Named
from support.origins import Origin
from support.records import ROOT

from sandbox.egress.placeholders import Placeholders

SECRET_FLAGS, SCRIPT = ["--secret", "SERVICE_TOKEN@example.com"], "echo $SERVICE_TOKEN"


def test_a_stored_placeholder_works_in_a_later_run_and_after_the_key_has_changed(env):
    origin = Origin(env)
    flags = [*origin.flags, "--keep-home", "--secret", f"SERVICE_TOKEN@{origin.authority}"]
    ok(env.sh("echo $SERVICE_TOKEN > ~/.token", flags))
    env.environ["SERVICE_TOKEN"] = "fake-new-key-of-another-length"
    echoed = ok(env.sh(f'curl -s -H "Authorization: $(cat ~/.token)" {origin.url}/echo', flags))
    assert (
        origin.requests[0]["headers"]["authorization"] == env.environ["SERVICE_TOKEN"]
        and "fake" not in echoed
    )


def test_fresh_homes_and_other_projects_get_other_placeholders(env):
    other = put(env.home / "other/file", "").parent
    runs = [([], env.work), ([], env.work), (["--keep-home"], env.work), (["--keep-home"], other)]
    assert len({ok(env.sh(SCRIPT, [*SECRET_FLAGS, *flags], cwd=cwd)) for flags, cwd in runs}) == 4


def test_a_named_sandbox_keeps_its_placeholder_over_a_restart_and_a_fork(env):
    named, fork = Named(env).up(*SECRET_FLAGS, "--review"), Named(env, "fork")
    first = ok(named.sh(SCRIPT))
    ok(named.cli("stop"))
    ok(named.cli("fork", "fork"))
    assert ok(named.up().sh(SCRIPT)) == ok(fork.sh(SCRIPT)) == first


def test_placeholders_of_the_first_format_open(tmp_path):
    shutil.copy(ROOT / "tests/samples/placeholders-v1.json", path := tmp_path / "placeholders.json")
    assert Placeholders(path).get("SERVICE_TOKEN", "any") == "5f0c2a9e41b7d3681c"
