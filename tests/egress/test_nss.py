"""Chromium, the real one, trusts the run's CA and no other."""

import pytest
from support.env import ok
from support.origins import Origin, signer

from sandbox.egress import ca_bundle, nss

CHROMIUM = "chromium --headless --no-sandbox --disable-gpu --user-data-dir=$(mktemp -d) --dump-dom"


def test_chromium_trusts_the_runs_ca_with_no_flag(backend_env):
    origin = Origin(backend_env)
    # The workspace image has no browser.
    hosts = [
        "--read",
        "/usr/lib",
        "--read",
        "/usr/bin",
        "--read",
        "/usr/share",
        "--read",
        "/etc/chromium.d",
        "--read",
        "/etc/fonts",
    ] * (backend_env.backend == "docker")
    result = backend_env.sh(f"{CHROMIUM} {origin.url}", [*origin.flags, *hosts])
    assert "hello" in ok(result) and "private home" not in result.stderr


def test_two_runs_that_share_a_kept_home_each_trust_their_own_ca(env):
    origin = Origin(env)
    flags = [*origin.flags, "--keep-home"]
    first = env.start(f"echo ready; read go; {CHROMIUM} {origin.url} 2>/dev/null", flags)
    assert "hello" in ok(env.sh(f"{CHROMIUM} {origin.url}", flags))
    assert "kept home" not in env.sh(f"{CHROMIUM} about:blank", ["--keep-home"]).stderr
    output, errors = first.communicate("go\n", timeout=60)
    assert "hello" in output and "kept home" not in errors


@pytest.mark.parametrize("is_known", [True, False])
def test_in_a_tunnel_chromium_trusts_only_the_upstream_cas_that_the_user_named(env, is_known):
    origin = Origin(env)
    flags = [*(origin.flags if is_known else origin.flags[:-2]), "--tunnel", origin.name]
    assert ("hello" if is_known else "ERR_CERT_AUTHORITY_INVALID") in env.attempt(
        f"{CHROMIUM} {origin.url}", flags
    )


def test_a_malformed_certificate_is_left_out():
    [good] = ca_bundle.pem_to_der(signer().certificate)
    assert (
        nss.database([b"\x30\x82\x00\x01\x30", b"\x30\x00", good]) == nss.database([good]) != nss.database([])
    )
