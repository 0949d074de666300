from types import SimpleNamespace

import pytest
from sandbox_first_agent.approvals import Approver
from sandbox_first_agent.core.hooks import HookDecision
from sandbox_first_agent.core.interrupt import Interrupt
from sandbox_first_agent.core.tool import Intent, Refused
from sandbox_first_agent.permissions import settings
from support.scripted import call

from sandbox import Policy

TOUCH = Intent("execute", "", command="touch a")


def approver_for(env, answer=None, **tables):
    """An approver whose user always gives `answer`, and the list of the questions that it has asked."""
    questions = []
    environment = SimpleNamespace(
        policy=Policy(**tables),
        workspace=str(env.work),
        cwd=str(env.work),
        resolve_symlinks=str,
        log=lambda *_, **__: None,
    )
    interface = SimpleNamespace(ask=lambda question: questions.append(question) or answer)
    return Approver(environment, interface), questions


def is_allowed(approver, tool="Bash", intent=TOUCH, hook=None):
    context = SimpleNamespace(call="call", agent=None, interrupt=Interrupt())
    try:
        approver.authorise(tool, intent, context, HookDecision(hook))
    except Refused:
        return False
    return True


@pytest.mark.parametrize(
    ("permissions", "hook", "allowed"),
    [
        ({}, None, True),
        ({}, "deny", False),
        ({}, "ask", False),
        ({"mode": "ask"}, None, False),
        ({"mode": "ask"}, "allow", True),
        ({"mode": "plan"}, "allow", False),
        ({"ask": ["Bash(touch *)"]}, "allow", False),
        ({"deny": ["Bash(touch *)"]}, "allow", False),
    ],
)
def test_a_hook_overrides_only_the_modes_question(env, permissions, hook, allowed):
    assert is_allowed(approver_for(env, permissions=permissions)[0], hook=hook) == allowed


def test_a_hook_cannot_turn_a_denial_into_a_question(env):
    assert is_allowed(approver_for(env, "once")[0], hook="ask")
    assert not is_allowed(approver_for(env, "once", permissions={"deny": ["Bash(touch *)"]})[0], hook="ask")


@pytest.mark.parametrize(
    ("answer", "allowed", "asked", "saved"),
    [
        (None, False, 2, False),
        ("no", False, 2, False),
        ("once", True, 2, False),
        ("run", True, 1, False),
        ("always", True, 1, True),
    ],
)
def test_an_answer_lasts_only_as_long_as_it_says(env, answer, allowed, asked, saved):
    approver, questions = approver_for(env, answer, permissions={"mode": "ask"})
    assert [is_allowed(approver), is_allowed(approver)] == [allowed] * 2
    assert (len(questions), settings.saved_file(env.work).exists()) == (asked, saved)


def test_a_fetch_follows_the_sandboxs_network_rules(env):
    def fetches(**tables):
        approver, _ = approver_for(env, network={"allow": ["open.test"], "deny": ["denied.test"]}, **tables)
        hosts = ("open.test", "unlisted.test", "denied.test")
        return [is_allowed(approver, "WebFetch", Intent("fetch", "", host=host, port=443)) for host in hosts]

    assert fetches() == [True, False, False]
    assert fetches(permissions={"mode": "ask"}) == [False, False, False]
    assert fetches(permissions={"allow": ["WebFetch"]}) == [True, True, False]


def test_a_rule_of_the_system_policy_cannot_be_removed_during_a_run(env, system_policy):
    system_policy('permissions.deny = ["Bash(touch *)"]')
    approver, _ = approver_for(env, permissions={"deny": ["Bash(touch *)", "Bash(rm *)"]})
    for rule in approver.settings.deny:
        approver.remove("deny", rule)
    assert approver.settings.deny == ("Bash(touch *)",) and not is_allowed(approver)


def test_with_no_terminal_a_question_is_a_refusal_that_names_the_rule(env, agent):
    [output] = agent(
        call("Bash", command="touch a"), flags=["--in-place", "--permission-mode", "ask"]
    ).outputs
    assert "--allowedTools 'Bash(touch a)'" in output and not (env.work / "a").exists()
