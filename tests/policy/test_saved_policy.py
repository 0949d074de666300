from sandbox.policy.models import Policy
from sandbox.policy.saved_policy import SavedPolicy


def notices(then, now):
    said = []
    SavedPolicy.of(then, then).resume("/", now, [], said.append)
    return said


def test_a_config_whose_secrets_have_become_optional_has_not_changed():
    secrets = {"TOKEN": ["example.com"]}
    assert notices(Policy(secrets=secrets), Policy(secrets=secrets, optional=["TOKEN"])) == []


def test_a_changed_server_is_named_once():
    [notice] = notices(Policy(servers={"own": {"url": "https://example.com", "secrets": ["KEY"]}}), Policy())
    assert notice.endswith("keeps its own servers.own")
