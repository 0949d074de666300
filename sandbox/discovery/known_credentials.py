"""The credentials that a run is given, apart from its secrets. The audit log redacts them."""

import re
from collections.abc import Iterable, Mapping

from sandbox.audit import credentials
from sandbox.filesystem import environment
from sandbox.policy.models import Policy

_VARIABLE = r"\$\{(\w+)(?::-([^}]*))?\}"  # As an MCP server's settings name one.


def of_variables(variables: Iterable[tuple[str, str]]) -> list[str]:
    return [found for name, value in variables for found in credentials.in_variable(name, value)]


def of_policy(policy: Policy, environ: Mapping[str, str]) -> list[str]:
    variables = list(environment.requested_variables(policy.env, environ).items())
    keys = (*policy.agent.key_variables, *policy.secrets)
    variables += [("API_KEY", environ.get(name, "")) for name in keys]
    urls = [policy.agent.base_url or "", environ.get(policy.agent.provider.url_variable, "")]

    def expanded(text: str) -> str:
        variables.extend((name, environ.get(name, "")) for name, _ in re.findall(_VARIABLE, text))
        return re.sub(_VARIABLE, lambda match: environ.get(match[1]) or match[2] or "", text)

    for server in policy.mcp.values():
        for name, value in (*server.env.items(), *server.headers.items()):
            variables.append((name, expanded(value)))
        variables.append(("", expanded(" ".join(server.command))))
        urls.append(expanded(server.url or ""))
    for collector in policy.audit.forward:
        variables += collector.headers.items()
        urls.append(collector.url)
    variables += [("", url) for url in urls]
    in_paths = [found for url in urls for found in credentials.in_url(url)]
    return of_variables(pair for pair in variables if pair[1]) + in_paths
