import time
from email.utils import formatdate

import pytest
from sandbox_first_agent.model.errors import ServerError


@pytest.mark.parametrize(
    ("body", "window"),
    [
        ({"code": "context_length_exceeded", "message": "Your input is too large."}, None),
        ("Input tokens exceed the configured limit of 272,000 tokens.", 272000),
        ({"error": {"message": "prompt is too long: 213462 tokens > 200000 maximum"}}, 200000),
        ("input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000", 200000),
        ("The engine prompt length 40000 exceeds the max_model_len 32768.", 32768),
        ("The prompt (length 9000) is longer than the maximum model length of 8192.", 8192),
        ({"code": 400, "type": "exceed_context_size_error", "n_prompt_tokens": 3501, "n_ctx": 512}, 512),
        ("The input (281421 tokens) is longer than the model's context length (204800 tokens).", 204800),
        ("Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens).", 4090),
        ("prompt too long; exceeded max context length by 200 tokens", None),
        (
            {"error": "Trying to keep the first 9120 tokens. It is loaded with context length of only 4096"},
            4096,
        ),
        ("This endpoint's maximum context length is 131072 tokens. However, you requested 132463", 131072),
        ({"message": "Provider returned error", "metadata": {"raw": "maximum prompt length is 8000"}}, 8000),
        (
            [
                {
                    "error": {
                        "message": "The input token count (9) exceeds the maximum number of tokens allowed (8)"
                    }
                }
            ],
            8,
        ),
        ("Prompt contains 40000 tokens, too large for model with 32768 maximum context length", 32768),
    ],
)
@pytest.mark.parametrize("status", [400, None])
def test_an_overflow_is_recognised_with_its_window(body, window, status):
    error = ServerError(body, status)
    assert (error.is_overflow, error.is_transient, error.number("window")) == (True, False, window)


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (None, {"code": "cyber_policy"}, "blocked"),
        (
            400,
            {"code": "invalid_prompt", "message": "flagged as potentially violating our usage policy"},
            "blocked",
        ),
        (403, {"code": 403, "message": "m requires moderation on Azure. Your input was flagged"}, "blocked"),
        (429, {"type": "insufficient_quota"}, "quota"),
        (429, {"code": "project_spend_limit_exceeded"}, "quota"),
        (429, {"error": {"details": {"error_code": "enforced_spend_limit_reached"}}}, "quota"),
        (429, "You exceeded your current quota. Please retry in 3s", "transient"),
        (429, "too many tokens a minute for this context length", "transient"),
        (None, {"code": "server_error"}, "transient"),
        (None, {"type": "server_error", "code": 502}, "transient"),
        (None, None, "transient"),
        (None, {"code": "stream_read_error"}, "transient"),
        (503, "upstream failed; see retry_policy", "transient"),
        (None, {"code": "safety_check_failed"}, None),
        (529, "Overloaded", "transient"),
        (None, {"code": "data_residency_mismatch"}, None),
        (422, {"detail": [{"msg": "no", "input": "the context window of bio_policy"}]}, None),
    ],
)
def test_each_error_is_of_one_kind(status, body, kind):
    error = ServerError(body, status)
    kinds = {name: error.says(name) for name in ("blocked", "quota")}
    kinds |= {"transient": error.is_transient, "overflow": error.is_overflow}
    assert [name for name, holds in kinds.items() if holds] == ([kind] if kind else [])


@pytest.mark.parametrize(
    ("body", "headers", "seconds"),
    [
        ("Please try again in 250ms. Visit 2 pages.", {}, 0.25),
        ("Please try again in 1h2m3.5s.", {}, 3723.5),
        ("Try again in 2 minutes", {}, 120),
        ({"retry_after": 4}, {}, 4),
        ({"headers": {"Retry-After": "6"}}, {}, 6),
        ("try again in 9s", {"retry-after": "2", "retry-after-ms": "1500"}, 1.5),
        ("try again in a moment", {"retry-after": "nan"}, None),
        ("", {"retry-after": "Thu, 01 Jan 2015 00:00:00 GMT"}, 0),
    ],
)
def test_a_wait_is_read_from_headers_or_words(body, headers, seconds):
    assert ServerError(body, 429, headers).wait == seconds


def test_a_wait_may_be_a_date():
    assert (
        3000 < ServerError("", 429, {"retry-after": formatdate(time.time() + 3600, usegmt=True)}).wait <= 3600
    )
