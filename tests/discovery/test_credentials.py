import json

import pytest

from sandbox.discovery.credentials import without_credentials

KEY = "Zm9vYmFy0123456789abcdef"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps({"env": {"GITHUB_TOKEN": KEY}})),
        ("a.json", json.dumps({"servers": {"x": {"headers": {"X-Custom": KEY}}}})),
        ("a.json", json.dumps({"servers": {"x": {"args": ["run", "--api-key", KEY]}}})),
        ("a.json", json.dumps({"servers": {"x": {"args": ["-e", f"DB_PASSWORD={KEY}"]}}})),
        ("a.json", json.dumps({"servers": {"x": {"args": [f"postgres://me:{KEY}@example.com/db"]}}})),
        ("a.json", json.dumps({"url": f"https://example.com/mcp?apiKey={KEY}"})),
        ("a.json", json.dumps({"command": f"curl -H 'Authorization: Bearer {KEY}'"})),
        ("a.json", json.dumps({"note": f"sk-{KEY}"})),
        ("a.json", json.dumps({"secret": f'a/"é{KEY}'})),
        ("a.json", json.dumps({"secret": f"é{KEY}"}, ensure_ascii=False)),
        ("a.toml", f'\ufeff[x]\r\nexperimental_bearer_token = "{KEY}"\r\n'),
        ("a.toml", f'# api_key = "{KEY}"\n'),
        ("a.yml", f"api-key:\n- groq={KEY}\n"),
        ("a.yml", f"api-key: [groq={KEY}==]\n"),
        ("a.yml", f"#openai-api-key: {KEY}\n"),
        (".env", f"export GROQ_API_KEY='{KEY}'\n"),
    ],
)
def test_a_credential_is_left_out(name, text):
    copy, _ = without_credentials(name, text.encode(), {})
    assert KEY not in copy.decode() and b"credential-left-out" in copy


@pytest.mark.parametrize(
    "tree",
    [
        {"env": {"GH_PAT": "hunter"}},
        {"env": {"DB_PASS": "hunter"}},
        {"args": ["-e", "PGPASSWORD=hunter"]},
        {"command": "PGPASSWORD=hunter psql"},
        {"url": "https://example.com/mcp?key=hunter"},
        {"command": "curl -u me:hunter https://example.com"},
    ],
)
def test_so_is_one_that_reads_like_a_word(tree):
    copy, named = without_credentials("a.json", json.dumps(tree).encode(), {})
    assert b"hunter" not in copy and len(named) == 1


def test_other_settings_stay_as_they_are_written():
    text = """# A note on the token: keep it safe.
    env_key = "S3_API_KEY"
    cli_auth_credentials_store = "keyring"
    max_tokens = "320000000"
    key = "~/.config/tool/key"
    preferred_auth = "api_key"
    apiKeyHelper = "print-my-key --now"
    [headers]
    Authorization = "Bearer ${TOKEN}"
    Accept = "application/json"
    """
    assert without_credentials("a.toml", text.encode(), {}) == (text.encode(), [])


def test_a_held_secret_becomes_its_placeholder_and_others_are_named():
    text = json.dumps({"env": {"A_KEY": KEY, "B_KEY": KEY[::-1], "C": f"Bearer {KEY}"}}).encode()
    copy, named = without_credentials("a.json", text, {KEY: "0" * 24})
    assert json.loads(copy)["env"] == {
        "A_KEY": "0" * 24,
        "B_KEY": "credential-left-out",
        "C": f"Bearer {'0' * 24}",
    }
    assert named == ["env.B_KEY"]


def test_a_credential_that_cannot_be_replaced_is_an_error():
    with pytest.raises(ValueError, match="token is spelt"):
        without_credentials("a.json", b'{"token": "\\u0041%s"}' % KEY.encode(), {})


def test_a_short_key_is_replaced_at_its_own_place_alone():
    text = "model: lm-studio/qwen\nopenai-api-key: lm-studio\npassword: ab12\nnote: ab12\n"
    expected = "model: lm-studio/qwen\nopenai-api-key: 0000\npassword: credential-left-out\nnote: ab12\n"
    assert without_credentials("a.yml", text.encode(), {"lm-studio": "0000"}) == (
        expected.encode(),
        ["password"],
    )
