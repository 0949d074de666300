"""The variables and files that point a sandbox's tools at the proxy and at the run's CA."""

import os
from pathlib import Path
from typing import NamedTuple

from sandbox.egress import ca_bundle, nss
from sandbox.egress.netns_helper import GUEST_ADDRESS
from sandbox.egress.settings import ProxySettings

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT"),
    *("GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "DENO_CERT", "AWS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
    *("NIX_SSL_CERT_FILE", "HEX_CACERTS_PATH", "CONDA_SSL_VERIFY", "HTTPLIB2_CA_CERTS"),
)


class GuestEnv(NamedTuple):
    variables: dict[str, str]
    files: dict[str, bytes]  # By their names in the folder.
    resolv_conf: str
    hosts: str


def build(settings: ProxySettings, proxy_url: str, folder: str) -> GuestEnv:
    """`folder` is where the sandbox will see the files. Of each secret it gets only the placeholder."""
    variables = dict.fromkeys(_PROXY_VARIABLES, proxy_url) | {"no_proxy": "localhost,127.0.0.1,::1"}
    variables |= {name.upper(): value for name, value in variables.items()}
    files = {}
    if settings.ca:
        bundle = settings.ca.certificate
        # Only in a tunnel does a client see an origin's own certificate, and a short bundle loads faster.
        if settings.tunnel:
            bundle += settings.upstream_ca_pem
        files = nss.database(ca_bundle.pem_to_der(bundle))  # Chromium has the public CAs built in.
        if settings.tunnel:
            bundle += Path(ca_bundle.system_bundle()).read_text("latin-1")
        files |= {"ca.pem": bundle.encode("latin-1"), "ca.jks": ca_bundle.java_store(bundle)}
        variables |= dict.fromkeys(_BUNDLE_VARIABLES, f"{folder}/ca.pem")
        option = f"-Djavax.net.ssl.trustStore={folder}/ca.jks"
        variables["JAVA_TOOL_OPTIONS"] = f'"{option}"' if " " in option else option
    variables |= {secret.name: secret.placeholder for secret in settings.secrets}
    hosts = f"127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.0.1 {os.uname().nodename}\n"
    # The timeout is long because the first lookup may have to start the proxy. Lookups never wait for approval.
    return GuestEnv(variables, files, f"nameserver {GUEST_ADDRESS}\nsearch .\noptions timeout:15\n", hosts)
