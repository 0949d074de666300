import random
import string

import pytest

from sandbox.filesystem.registry_urls import LEFT_OUT, UNUSABLE_HOST, without_credentials

UUID = "5ed4505a-6898-4d2e-9029-a46e2bf4bacc"


def clean(text):
    return without_credentials(text, lambda word: word == "${GIVEN}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:pw@example.com/simple", "https://example.com/simple"),
        ("https://pw@example.com:8443/simple", "https://example.com:8443/simple"),
        ("https://me@example.org:p/w@r#d?,@example.com/simple", "https://example.com/simple"),
        ("https://me:pw@[::1]:80/a", "https://[::1]:80/a"),
        ("git+ssh://git:pw@example.com/a", "git+ssh://example.com/a"),
        ("corp=https://me:pw@example.com/a", "corp=https://example.com/a"),
        ("me:pw@example.com/a,direct", "example.com/a,direct"),
        ("https://example.org,https://me:pw@example.com|off", "https://example.org,https://example.com|off"),
        ("https://a:b@example.org\nhttps://c:d@example.com", "https://example.org\nhttps://example.com"),
        ("https://example.com/a?key=b,c,direct", "https://example.com/a,direct"),
        ("https://example.com/t/word/main", f"https://example.com/t/{LEFT_OUT}/main"),
        ("t/word/main", f"t/{LEFT_OUT}/main"),
        ("https://example.com/x7Kq2mZp9LwB4nRt/corp/", f"https://example.com/{LEFT_OUT}/corp/"),
        (f"https://example.com/{UUID}/npm", f"https://example.com/{LEFT_OUT}/npm"),
        ("https://example.com/my-token/npm", f"https://example.com/{LEFT_OUT}/npm"),
        ("https://me:${OTHER}@example.com/${OTHER}", f"https://example.com/{LEFT_OUT}"),
        ("https://me:p/w@localhost/simple", f"https://{UNUSABLE_HOST}/"),
    ],
)
def test_a_credential_is_taken_out_wherever_it_is(text, expected):
    assert clean(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "sparse+https://example.com/artifactory/api/cargo/crates-remote/index/",
        "https://example.com/api/v4/projects/12345678/packages/pypi/simple",
        f"https://example.com/corp/{UUID}/_packaging/feed@Local/npm/registry/",
        "https://example.com/MyCompanyFeed/My%20Project/manylinux2014_x86_64/cu118/py311env/root/+simple/",
        "https://example.com:8443/@scope/feed@1.0/",
        "ssh://git@example.com/index.git",
        "https://me:${GIVEN}@example.com/${GIVEN}/",
        "conda-forge",
        "file:///srv/a@b.example/x7Kq2mZp9LwB4nRt",
        "/srv/a@b.example/x7Kq2mZp9LwB4nRt",
    ],
)
def test_an_ordinary_address_stays_as_it_is(text):
    assert clean(text) == text


@pytest.mark.parametrize(
    ("alphabet", "length"), [(string.ascii_letters + string.digits, 16), (string.hexdigits[:16], 32)]
)
def test_random_tokens_in_a_path_are_recognised(alphabet, length):
    seeded = random.Random(0)
    tokens = ("".join(seeded.choices(alphabet, k=length)) for _ in range(2000))
    assert sum(token in clean(f"https://example.com/{token}/simple") for token in tokens) <= 2
