import asyncio
import time
from contextlib import asynccontextmanager

from sandbox_first_agent.agent import Agent
from sandbox_first_agent.cli.tui.app import ChatApp
from sandbox_first_agent.cli.tui.widgets import ApprovalScreen, PromptInput, ToolCallView
from sandbox_first_agent.core import events
from support.env import put
from support.origins import Origin
from support.scripted import ScriptedModel, call
from textual.widgets import Markdown

from sandbox import Policy
from sandbox.egress.approvals import threaded_ask
from sandbox.runtime.run_config import RunConfig


class ChatUser:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, self.screen
            await self.pilot.pause(0.02)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.screen for text in texts))

    async def sends(self, text, wait=True):
        self.app.query_one(PromptInput).text = text
        await self.pilot.press("enter")
        await self.until(lambda: not wait or not self.app.worker)


@asynccontextmanager
async def chatting(env, model, history=(), **tables):
    app = ChatApp()
    policy = Policy(agent={"base_url": model.url}, filesystem={"review": True}, **tables)
    with Agent(RunConfig(policy, env.work, ask=threaded_ask(app.ask_about_host)), app) as app.agent:
        app.agent.conversation.add(history)
        try:
            async with app.run_test(size=(80, 24)) as pilot:
                yield ChatUser(pilot)
        finally:
            app.stop_worker()


def test_a_turn_shows_markdown_folded_calls_diffs_and_counts_and_is_applied(env):
    hostile = "echo '[/]folded[link=x]' $(printf '\\033[2J'); echo out$((6*7))"
    model = ScriptedModel(
        env,
        [call("Bash", command=hostile), call("Write", file_path="a", content="new\n")],
        "It is **done**.",
    )

    async def run():
        async with chatting(env, model) as user:
            await user.sends("do it")
            await user.sees("It is done.", "+new", "[/]folded[link=x]", "128 cached")
            assert "out42" not in user.screen and user.app.query_one(Markdown).source == "It is **done**."
            await user.pilot.click(user.app.query(ToolCallView).first().query_one("CollapsibleTitle"))
            await user.sees("out42")
            assert "\x1b" not in user.screen
            user.app.query_one(PromptInput).focus()
            await user.sends("/diff")
            await user.sees("+++ b/a")
            assert not (env.work / "a").exists()
            await user.sends("/apply")
            await user.sees("applied 1 change")
            assert (env.work / "a").read_text() == "new\n"

    asyncio.run(run())


def test_questions_default_to_no_and_hosts_appear_in_the_panel(env):
    origin = Origin(env)
    model = ScriptedModel(
        env,
        call("Write", file_path="a", content="new\n"),
        call("Bash", command=f"curl -s {origin.url} http://no.test"),
    )
    network = origin.network | {"allow": [], "deny": ["no.test"]}

    async def run():
        async with chatting(
            env, model, network=network, permissions={"mode": "ask", "allow": ["Bash"]}
        ) as user:
            await user.sends("go", wait=False)
            await user.sees("+new", "Allow once", "Always allow")
            await user.pilot.press("a", "y", "enter")
            await user.sees("wants to reach origin.test")
            await user.pilot.press("up", "up", "enter")
            await user.sees("done", "blocked", "no.test ×1", "allowed", "origin.test ×1")
            assert not isinstance(user.app.screen, ApprovalScreen)

    asyncio.run(run())
    assert "the user said no" in model.outputs[0] and "hello" in model.outputs[1]


def test_escape_interrupts_and_input_has_lines_and_history(env):
    model = ScriptedModel(env, call("Bash", command="sleep 300"))

    async def run():
        async with chatting(env, model) as user:
            await user.pilot.press("a", "ctrl+j", "b", "enter")
            await user.sees("sleep 300")
            await user.pilot.press("escape")
            await user.sees("interrupted")
            await user.until(lambda: not user.app.worker)
            await user.pilot.press("up")
            assert user.app.query_one(PromptInput).text == "a\nb"
            await user.pilot.press("enter")
            await user.sees("done")

    asyncio.run(run())
    assert "Interrupted" in model.outputs[0]


def test_the_slash_commands_work_and_a_new_denial_reaches_scripts(env):
    put(env.work / "key", "canary")
    model = ScriptedModel(
        env, [call("TaskCreate", subject="a task"), call("Bash", command="cat key")], "done", "the summary"
    )
    shown = {
        "/permissions deny Read(key)": "deny: Read(key)",
        "/permissions mode ask": "mode: ask",
        "/permissions mode auto": "mode: auto",
    }
    shown |= {
        "go": "done",
        "/tasks": "[pending] a task",
        "/mcp": "no MCP",
        "/compact": "compacted",
        "/nope": "no command",
        "/help": "/quit",
    }

    async def run():
        async with chatting(env, model) as user:
            for line, text in shown.items():
                await user.sends(line)
                await user.sees(text)

    asyncio.run(run())
    assert "Permission denied" in model.outputs[1]


def test_the_command_works_on_a_real_terminal(env):
    model = ScriptedModel(env, "the reply")
    terminal = env.terminal("chat", *model.flags)
    terminal.expect("Enter sends")
    terminal.type("hello\r")
    terminal.expect("reply")
    terminal.type("/quit\r")
    terminal.expect("sandbox chat --resume")
    assert terminal.wait() == 0


def test_untrusted_text_is_escaped_is_not_markup_and_opens_no_link(env):
    def hostile(name):
        return f"{name}\x1b[2J [b] [A]"

    async def run():
        earlier = {"type": "message", "role": "assistant", "content": hostile("history")}
        async with chatting(env, ScriptedModel(env), history=[earlier]) as user:
            for event in (
                events.TextDelta(hostile("streamed") + " &#27;"),
                events.ModelReplied(1, "", 0, 0, 0, 0, 0),
                events.ModelReplied(2, hostile("whole"), 0, 0, 0, 0, 0),
                events.Notice(hostile("notice")),
                events.ToolStarted("call", "Bash", hostile("title"), {}),
                events.ToolFinished("call", "Bash", False, hostile("output"), "", 0, refused=True),
            ):
                user.app.show(event)
            await user.sees("output")
            shown, user.app.open_url = user.screen, opened.append
            for reply in user.app.query(Markdown):
                reply.post_message(Markdown.LinkClicked(reply, "https://a.test"))
            await user.app.push_screen(ApprovalScreen(hostile("question"), hostile("preview"), ["no"]))
            await user.sees("preview")
            return shown + user.screen

    opened = []
    shown = asyncio.run(run())
    assert opened == []
    names = ("history", "streamed", "whole", "notice", "title", "output", "question", "preview")
    assert [name for name in names if f"{name}\\x1b[2J [b] [A]" not in shown] == [] and "\x1b" not in shown


def test_an_interrupted_question_is_answered_no(env):
    async def run():
        async with chatting(env, ScriptedModel(env)) as user:
            answer = asyncio.create_task(asyncio.to_thread(user.app.ask_about_host, "a.test", 443))
            await user.sees("wants to reach a.test")
            user.app.agent.interrupt.set()
            return await answer

    assert asyncio.run(run()) == "no"
