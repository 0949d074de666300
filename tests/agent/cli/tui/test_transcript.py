import asyncio

from sandbox_first_agent.cli.tui import transcript
from sandbox_first_agent.cli.tui.transcript import Transcript
from sandbox_first_agent.core import events
from sandbox_first_agent.core.conversation import call_output, message
from support.chat import chatting
from support.scripted import ScriptedModel, call, said


def test_history_reasoning_and_output_are_shown_and_a_retry_discards_its_attempt(env):
    history = [
        message("user", "<environment>unseen</environment>"),
        message("user", "earlier task"),
        call("Bash", command="earlier call") | {"call_id": "old"},
        call_output("old", "exit code 3\nstdout:\nearlier output"),
        said("earlier answer"),
    ]

    async def run():
        async with chatting(env, ScriptedModel(env), history, {"prompts": ["earlier task"]}) as user:
            show = user.app.show
            show(events.ReasoningDelta("lost idea"))
            await user.sees("> earlier task", "earlier call", "exit code 3", "earlier answer", "lost idea")
            show(events.TextDelta("lost text"))
            show(events.Retrying("overloaded", 1, 0))
            show(events.ReasoningDelta("an idea\n\nits details"))
            show(events.ModelReplied(1, "", 1, 0, 0, 0, 0))
            show(events.ToolStarted("new", "Bash", "build", {}))
            for piece in (*(f"step {n}.\n" for n in range(50_000)), "10%", "\r\x1b[3", "2m99%"):
                show(events.ToolOutputDelta("new", piece))
            await user.sees("Thought: an idea", "step 49999.", "99%")
            gone = ("unseen", "lost", "its details", "step 49990.", "10%", "[3")
            assert [text for text in gone if text in user.screen] == []
            show(events.ToolFinished("new", "Bash", True, "exit code 0", "", 0))
            await user.until(lambda: "step 49995." not in user.screen)
            await user.pilot.press("shift+tab", "shift+tab", "enter")
            await user.sees("its details")

    asyncio.run(run())


def test_scrolling_up_holds_the_view_and_a_long_chat_drops_its_oldest_entries(env, monkeypatch):
    monkeypatch.setattr(transcript, "MAX_WIDGETS", 50)

    async def run():
        async with chatting(env, ScriptedModel(env)) as user:
            view = user.app.query_one(Transcript)
            for number in range(60):
                user.app.show(events.Notice(f"notice {number}."))
            await user.sees("notice 59.")
            await user.pilot.press("pageup")
            before = user.screen.split()
            user.app.show(events.ToolStarted("call", "Edit", "a", {}))
            user.app.show(events.ToolFinished("call", "Edit", True, "", "+added\n", 0))
            await user.until(lambda: len(view.children) == 61)
            await user.pilot.pause(0.1)
            assert user.screen.split()[:2] == before[:2] and "+added" not in user.screen
            await user.sends("go")
            await user.sees("+added", "done")
            await user.until(lambda: len(view.walk_children()) <= 51)

    asyncio.run(run())


def test_a_reply_that_comes_while_the_chat_closes_is_no_error(env):
    async def run():
        async with chatting(env, ScriptedModel(env)) as user:
            view = user.app.query_one(Transcript)
            view._pruning = True  # Textual then mounts nothing in it.
            await view._draw(events.TextDelta("a reply"))
            view._pruning = False
            assert not view.query(transcript.Markdown)

    asyncio.run(run())
