import json
from pathlib import Path

import pytest
from support import images, oci
from support.env import ok, put
from support.records import cli

from sandbox.batch.images import PermittedImages, from_root
from sandbox.util.errors import PolicyError

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("pattern", "permitted", "refused"),
    [
        ("debian", ["debian", "debian:latest", "own:1"], ["debian:12", "own:2", "docker://debian"]),
        ("debian:*", ["debian", "debian:12", f"debian:12@{DIGEST}"], ["debian:5000/x", "ubuntu"]),
        ("*", ["a-b", "x:1"], ["a/b", "x.tar", "./x", "~", "oci:x", "docker-archive:x", "docker://x", "-x"]),
        ("*", ["decaf:1"], ["decaf", DIGEST]),
        (
            "**",
            ["a/b/c"],
            ["example.com/a", "localhost/sandbox-root:a", "host:5000/a", "Host/a", "/etc/x.tar"],
        ),
        ("team*/*", ["team/a", "team-b/a:1"], ["team.example.com/a", "team/a/b", "team/a.tar"]),
        ("example.com/**", ["example.com/a/b:1"], ["example.com.example.net/a", "docker://example.com/a"]),
        ("docker://example.com/*", ["docker://example.com/a"], ["example.com/a"]),
        ("debian@*", [f"debian@{DIGEST}"], ["debian"]),
        (DIGEST, [DIGEST], [DIGEST[:-1] + "c"]),
        ("[::1]:5000/*", ["[::1]:5000/a"], ["1:5000/a"]),
        (
            "./images/*.tar",
            ["./images/a.tar", "images/a.tar", "/work/images/a.tar", "oci-archive:images/a.tar:tag"],
            ["images/a", "./images/b/a.tar", "./images/link/../a.tar", "/images/a.tar", "~/images/a.tar"],
        ),
        ("oci:*", ["oci:a"], ["oci:..", "oci:/", "oci:~", "oci:../a", "oci"]),
        ("oci:../all:task-*", ["oci:../all:task-1"], ["oci:../all:other", "oci:../all"]),
    ],
)
def test_a_glob_permits_only_images_from_its_own_kind_of_source(pattern, permitted, refused):
    check = PermittedImages("own:1", [pattern], Path("/work")).check
    for name in permitted:
        check(name)
    for name in refused:
        with pytest.raises(PolicyError, match=r"--allow-image|not the name of an image"):
            check(name)


@pytest.mark.parametrize("pattern", ["", "a b", "{a,b}", "Debian"])
def test_a_glob_that_could_match_no_name_is_refused(pattern):
    with pytest.raises(PolicyError, match="--allow-image"):
        PermittedImages(None, [pattern], Path("/work"))


def test_only_a_path_changes_for_a_task_in_another_folder():
    names = ["debian:12", "./a.tar", "oci:a:tag", "docker-archive:/b.tar", "not a name"]
    expected = ["debian:12", "/work/a.tar", "oci:/work/a:tag", "docker-archive:/b.tar", "not a name"]
    assert [from_root(name, Path("/work")) for name in names] == expected


def batch(env, lines, *flags):
    file = put(env.root / "tasks.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    return env.cli("batch", file, *flags)


def results(done):
    return {result["id"]: result for result in map(json.loads, ok(done).splitlines())}


def small_image(env, word):
    image = oci.Image(oci.programs("sh", "cat"), [oci.file("word", word)])
    return image.oci_archive(put(env.work / f"images/{word}.tar", ""))


def test_each_line_runs_in_its_own_image_and_one_that_is_not_permitted_stops_the_batch(env):
    for word in ("own", "one", "two"):
        small_image(env, word)
    (env.work / "sub").mkdir()
    cat, flags = {"command": ["cat", "/word"]}, ["--backend", "bubblewrap", "--image", "./images/own.tar"]
    lines = [
        cat | {"id": "own", "workspace": "sub"},
        cat | {"id": "one", "image": "images/one.tar"},
        cat | {"id": "two", "image": "images/two.tar", "workspace": "sub"},
    ]
    refusal = batch(env, lines, *flags, "--allow-image", "images/o*.tar")
    assert (refusal.returncode, refusal.stdout) == (125, "")
    assert "line 3: image: images/two.tar is not among" in refusal.stderr and "line 2" not in refusal.stderr
    first = results(batch(env, lines[:2], *flags, "--allow-image", "images/o*.tar"))
    resumed = results(batch(env, lines, *flags, "--allow-image", "images/*.tar"))
    assert {key: each["stdout"] for key, each in resumed.items()} == {
        word: word for word in ("own", "one", "two")
    }
    assert first == {key: resumed[key] for key in first}
    lines[1]["image"] = "images/two.tar"
    assert results(batch(env, lines, *flags, "--allow-image", "images/*.tar"))["one"]["stdout"] == "two"


def test_the_system_policy_binds_a_lines_image(env, system_policy):
    pinned = oci.Image(oci.programs("true")).oci_archive(env.root / "pinned.tar")
    system_policy(f'image = "{pinned}"')
    lines = [{"id": name, "command": ["true"], "image": name} for name in (pinned, small_image(env, "other"))]
    file = put(env.root / "tasks.jsonl", "\n".join(map(json.dumps, lines)))
    done = cli("batch", file, "-j1", "--backend", "bubblewrap", "--allow-image", f"{env.root}/**/*.tar")
    allowed, refused = map(json.loads, done.stdout.splitlines())
    assert allowed["exit_code"] == 0 and "exceeds the system policy" in refused["error"]


@pytest.mark.not_on("seatbelt")
def test_a_lines_image_has_the_batchs_root_user_and_place(backend_env, tmp_path_factory):
    env = images.use_debian(backend_env, tmp_path_factory)
    image, script = env.settings["image"], "id -un; pwd; touch made /run/lock/x; test ! -e /usr/bin/gcc"
    flags = ["--backend", env.backend, "--writable-root", "--workspace-at", "/app", "--user", "games"]
    done = batch(
        env, [{"id": 1, "command": ["sh", "-ec", script], "image": image}], *flags, "--allow-image", image
    )
    [result] = results(done).values()
    assert result["stdout"] == "games\n/app\n" and "made" in ok(env.cli("diff", result["run"]))
