"""Drives the chat in this process, as its user would."""

import time
from contextlib import asynccontextmanager

from sandbox_first_agent.agent import Agent
from sandbox_first_agent.cli.tui.app import ChatApp
from sandbox_first_agent.cli.tui.prompt_input import PromptInput

from sandbox import Policy
from sandbox.egress.approvals import threaded_ask
from sandbox.runtime.run_config import RunConfig


class ChatUser:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def box(self):
        return self.app.query_one(PromptInput)

    async def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, self.screen
            await self.pilot.pause(0.02)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.screen for text in texts))

    async def sends(self, text, wait=True):
        self.box.fill(text)
        await self.pilot.press("enter")
        await self.until(lambda: not wait or not self.app.worker)


@asynccontextmanager
async def chatting(env, model, history=(), state=(), **tables):
    app = ChatApp()
    policy = Policy(agent={"base_url": model.url}, filesystem={"review": True}, **tables)
    with Agent(RunConfig(policy, env.work, ask=threaded_ask(app.ask_about_host)), app) as app.agent:
        app.agent.conversation.add(history, **dict(state))
        try:
            async with app.run_test(size=(80, 24)) as pilot:
                yield ChatUser(pilot)
        finally:
            app.stop_worker()
