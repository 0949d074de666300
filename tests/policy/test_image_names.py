import pytest

from sandbox.policy.image_names import ImageReference, parse
from sandbox.util.errors import PolicyError

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("app", ("plain", "app")),
        ("team/app:1.0", ("plain", "team/app:1.0")),
        ("app:old.tar", ("plain", "app:old.tar")),
        (f"example.com:5000/a/b:1@{DIGEST}", ("plain", f"example.com:5000/a/b:1@{DIGEST}")),
        ("docker://[::1]:5000/app", ("registry", "[::1]:5000/app")),
        ("out/app.tar.gz", ("file", "out/app.tar.gz")),
        ("./app", ("file", "./app")),
        ("/srv/a:b", ("file", "/srv/a:b")),
        ("oci:out", ("file", "out")),
        ("oci-archive:a.tar:v1", ("file", "a.tar", "v1")),
        ("docker-archive:~/a.tar:app:1", ("file", "~/a.tar", "app:1")),
    ],
)
def test_the_spelling_of_an_images_name_decides_its_source(name, meaning):
    assert parse(name) == ImageReference(*meaning)


@pytest.mark.parametrize(
    "name",
    [
        "",
        "App",
        "--help",
        "a b",
        "a/../../info",
        "a?all=1",
        "a\r\nb",
        "a\n",
        "dir:/x",
        "oci:",
        "./a\0",
        "a" * 600,
    ],
)
def test_a_name_that_could_change_a_request_is_refused(name):
    with pytest.raises(PolicyError, match="is not the name of an image"):
        parse(name)
