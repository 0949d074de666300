import asyncio
import shlex
import subprocess
import threading

import pytest
from sandbox_first_agent.cli.tui import app
from sandbox_first_agent.cli.tui.folds import ToolCallView
from sandbox_first_agent.cli.tui.widgets import ApprovalScreen
from sandbox_first_agent.core import events
from sandbox_first_agent.core.conversation import Conversation, text_of
from support.chat import chatting
from support.env import COMMAND, put, wait_for
from support.origins import Origin
from support.scripted import ScriptedModel, call, failure
from textual.events import Paste
from textual.widgets import Markdown


@pytest.fixture(autouse=True)
def no_typing_pause(monkeypatch):
    monkeypatch.setattr(app, "TYPING_PAUSE_SECONDS", 0)


def prompts(model):
    return [text_of(request["input"][-1]) for request in model.requests if "role" in request["input"][-1]]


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
            assert "exit code" not in user.screen and user.app.query_one(Markdown).source == "It is **done**."
            await user.pilot.click(user.app.query(ToolCallView).first().query_one("CollapsibleTitle"))
            await user.sees("exit code 0", "out42")
            assert "\x1b" not in user.screen
            user.box.focus()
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
            assert user.box.text == "a\nb"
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


def test_on_a_real_terminal_ctrl_c_interrupts_and_closing_it_keeps_the_queue(env):
    def tmux(*words):
        argv = ["tmux", "-u", "-f", "/dev/null", "-S", env.root / "tmux", *words]
        return subprocess.run(argv, env=env.environ, capture_output=True, text=True, check=False).stdout

    def sees(text):
        wait_for(lambda: text in tmux("capture-pane", "-p"), 60)

    model = ScriptedModel(env, call("Bash", command="echo live$((6*7)); sleep 300"))
    command = shlex.join(map(str, [COMMAND, "chat", *model.flags]))
    tmux("new-session", "-d", "-x", "80", "-y", "24", "-c", env.work, command)
    try:
        sees("Enter sends")
        tmux("set-buffer", "one\ntwo")
        tmux("paste-buffer", "-p")
        tmux("send-keys", "Enter", "later", "Enter")
        sees("live42")
        tmux("send-keys", "C-c")
        sees("interrupted")
    finally:
        tmux("kill-server")
    (saved,) = env.home.rglob("conversation.jsonl")
    wait_for(lambda: Conversation.load(saved.parent.name).state.get("unsent") == ["later"], 30)
    assert prompts(model) == ["one\ntwo"]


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
                events.ReasoningDelta(hostile("reasoning")),
                events.Notice(hostile("notice")),
                events.ToolStarted("running", "Bash", "", {}),
                events.ToolOutputDelta("running", "\x1b]0;title\a\x1b[31mlive\x9b [b]"),
                events.ToolStarted("call", "Bash", hostile("title"), {}),
                events.ToolFinished("call", "Bash", False, hostile("output"), "", 0, refused=True),
            ):
                user.app.show(event)
            await user.sees("output", "live")
            shown, user.app.open_url = user.screen, opened.append
            for reply in user.app.query(Markdown):
                reply.post_message(Markdown.LinkClicked(reply, "https://a.test"))
            await user.app.push_screen(ApprovalScreen(hostile("question"), hostile("preview"), ["no"]))
            await user.sees("preview")
            return shown + user.screen

    opened = []
    shown = asyncio.run(run())
    assert opened == [] and "live\\x9b [b]" in shown
    names = ("history", "streamed", "whole", "reasoning", "notice", "title", "output", "question", "preview")
    assert [name for name in names if f"{name}\\x1b[2J [b] [A]" not in shown] == [] and "\x1b" not in shown


def test_an_interrupted_question_is_answered_no(env):
    async def run():
        async with chatting(env, ScriptedModel(env)) as user:
            answer = asyncio.create_task(asyncio.to_thread(user.app.ask_about_host, "a.test", 443))
            await user.sees("wants to reach a.test")
            user.app.agent.interrupt.set()
            return await answer

    assert asyncio.run(run()) == "no"


def test_queued_messages_are_edited_in_place_removed_and_sent_in_order(env):
    release = threading.Event()
    model = ScriptedModel(env, lambda *_: release.wait(30) and "done")

    async def run():
        async with chatting(env, model) as user:
            for text in ("first", "second", "third", "fourth", "/tasks"):
                await user.sends(text, wait=False)
            await user.sees("queued", "› second", "› fourth", "no tasks")
            await user.pilot.press("up", "up", "delete", "up", "enter")
            release.set()
            await user.until(lambda: not user.app.worker)
            assert prompts(model) == ["first"] and user.box.text == "second"
            await user.pilot.press("!", "enter")
            await user.until(lambda: len(model.requests) == 3)

    asyncio.run(run())
    assert prompts(model) == ["first", "second!", "fourth"]


def test_after_a_failure_an_interrupt_or_a_resume_the_queue_waits_for_enter(env):
    model = ScriptedModel(env, failure(400, "broken"), call("Bash", command="touch a"))
    state = {"unsent": ["fails", "!false", "asks", "last"]}

    async def run():
        async with chatting(env, model, state=state, permissions={"mode": "ask"}) as user:
            for paused, sent in (("fails", 0), ("!false", 1), ("asks", 1)):
                await user.sees(f"‖ {paused}")
                assert len(model.requests) == sent and not user.app.worker
                await user.pilot.press("enter")
            await user.sees("Allow once")
            await user.pilot.press("ctrl+c")
            await user.sees("interrupted", "‖ last")
            await user.sends("instead")
            await user.sees("done", "‖ last")

    asyncio.run(run())
    assert prompts(model) == ["fails", "asks", "instead"] and "Refused" in model.outputs[0]


def test_a_question_waits_until_the_user_stops_typing(env, monkeypatch):
    async def run():
        async with chatting(env, ScriptedModel(env)) as user:
            await user.pilot.press("a")
            monkeypatch.setattr(app, "TYPING_PAUSE_SECONDS", 1000)
            answer = asyncio.create_task(asyncio.to_thread(user.app.ask_about_host, "a.test", 443))
            await user.pilot.pause(0.2)
            await user.pilot.press("up", "b")
            assert user.box.text == "ba"
            monkeypatch.setattr(app, "TYPING_PAUSE_SECONDS", 0)
            await user.sees("wants to reach a.test")
            await user.pilot.press("ctrl+c")
            return await answer

    assert asyncio.run(run()) == "no"


def test_the_box_completes_keeps_a_mistake_and_takes_a_paste_and_ctrl_c_copies_clears_then_quits(env):
    put(env.work / "src/main.py", "x")
    model = ScriptedModel(env)

    async def run():
        async with chatting(env, model) as user:
            await user.sends("/un-do 2")
            await user.sees("no command /un-do; did you mean /undo?")
            assert user.box.text == "/un-do 2"
            await user.pilot.press("g", "o", "shift+left", "ctrl+c")
            assert (user.app.clipboard, user.box.text) == ("o", "go")
            await user.sends("/nope")
            await user.pilot.press("ctrl+c", "/", "c", "down", "enter", "@", "m")
            await user.sees("@src/main.py")
            await user.pilot.press("tab")
            user.app.post_message(Paste("a\r\x1b[2J\r\nb"))
            await user.until(lambda: user.box.text == "/compact @src/main.py a\n\\x1b[2J\nb")
            await user.pilot.press("ctrl+d", "ctrl+c")
            await user.sees("press Ctrl+C again")
            assert user.box.text == "" and user.app.return_code is None
            await user.pilot.press("ctrl+c")
            await user.until(lambda: user.app.return_code == 0)

    asyncio.run(run())
    assert model.requests == []
