"""Runs one hook with its input, and holds what the hooks of a session share: files and background hooks."""

import json
import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from sandbox.policy.extension_tables import Hook
from sandbox.util.errors import SandboxError

from ...core.interrupt import Interrupt, Interrupted
from ...environment import SandboxEnvironment
from ...permissions.settings import Notify
from ..host import HookHost
from . import parsing, processes
from .parsing import HookResult

# For each field of the input that names a transcript, the file's name and text.
Transcripts = Mapping[str, tuple[str, str]]

_CLAUDE_TIMEOUT = 600
_GRACE_SECONDS = 5  # How long the end of a session waits for background hooks.
_MAX_EXPORTS = 32 << 10
_MIN_SECRET_LENGTH = 8  # A shorter value may be an ordinary word.
# What a guard at these events lets pass is sent on unredacted.
_JUDGING = ("PreToolUse", "PermissionRequest", "UserPromptSubmit")
_MIN_KEY_LENGTH = 20  # No guard could tell a shorter value, such as a password, by its shape.
_UNSEEN_KEY = (
    "it holds a key or a secret, which the guard {!r} may not see\n"
    'leave that out, or give the hook on_failure = "continue"'
)
_FILE_ERROR = re.compile(r"No such file|Permission denied|Read-only file system|not found")
_FIND_SCRATCH = 'for each in /tmp "$TMPDIR" "$HOME"; do [ -w "$each" ] && printf %s "$each" && break; done'
# By a rename, since a concurrent hook may be reading the file.
_WRITE = 'umask 077; mkdir -p "${1%/*}" && cat > "$1.$$" && mv -f "$1.$$" "$1" && [ -f "$1" ] && echo done'


class HookSession:
    """Hooks run in the agent's sandbox, except those with `host`, which `configure` has checked."""

    def __init__(self, host: HookHost, env: SandboxEnvironment, notify: Notify) -> None:
        self._agent, self._env, self._notify = host, env, notify
        self._folder_name, self._has_files = f"sandbox-hooks-{os.urandom(8).hex()}", False
        self._background: list[threading.Thread] = []
        self._cancel = Interrupt()
        self._notes: list[str] = []
        self._warned: set[str] = set()
        self._env_file = os.urandom(8).hex()

    @cached_property
    def _folder(self) -> str:
        """In the sandbox's own scratch space, so it is not among the held changes. Agents may share that."""
        parent = os.fsdecode(self._env.sandbox.run_unlogged(["sh", "-c", _FIND_SCRATCH])) or "/tmp"
        return f"{parent}/{self._folder_name}"

    def run(
        self,
        event: str,
        hook: Hook,
        fields: Mapping[str, object],
        transcripts: Transcripts,
        interrupt: Interrupt,
    ) -> HookResult:
        """A background hook's result is empty. What it says later is given by `take_notes`."""

        def in_background(cancel: Interrupt) -> None:
            with suppress(Interrupted, SandboxError):
                result = self._run(event, hook, fields, transcripts, cancel)
                self._notes.append(result.context or ("" if result.failure else result.block))

        if not hook.background:
            return self._run(event, hook, fields, transcripts, interrupt)
        thread = threading.Thread(target=in_background, args=(self._cancel,), name=hook.line[:200])
        thread.start()
        self._background.append(thread)
        return HookResult()

    def take_notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        return notes

    def take_exports(self) -> str:
        """What SessionStart hooks wrote to CLAUDE_ENV_FILE."""
        # Each file is read once and has a new name: code that the model put in one would evade the Bash rules.
        path, self._env_file = f"{self._folder}/{self._env_file}", os.urandom(8).hex()
        argv = ["sh", "-c", 'head -c "$2" "$1"; rm -f "$1"', "sh", path, str(_MAX_EXPORTS + 1)]
        if len(content := self._env.sandbox.run_unlogged(argv)) > _MAX_EXPORTS:
            self._notify(
                f"CLAUDE_ENV_FILE is over the limit of {_MAX_EXPORTS >> 10} KiB, so it is passed over"
            )
            return ""
        return content.decode(errors="replace").replace("\0", "")

    def close(self) -> None:
        """End the background hooks and remove the files. The session can be used again."""
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._background:
            thread.join(max(0, deadline - time.monotonic()))
        if running := [thread.name for thread in self._background if thread.is_alive()]:
            self._notify(f"the session is over, so these background hooks are stopped: {'; '.join(running)}")
        for note in filter(None, self.take_notes()):
            self._notify(f"a background hook answered too late for the model: {note[:2000]}")
        self._cancel.set()
        self._background, self._cancel = [], Interrupt()
        if self._has_files:
            self._env.sandbox.run_unlogged(["rm", "-rf", self._folder])

    def _run(
        self,
        event: str,
        hook: Hook,
        fields: Mapping[str, object],
        transcripts: Transcripts,
        interrupt: Interrupt,
    ) -> HookResult:
        env, mode = self._env, str(self._agent.permission_mode)
        if hook.line in env.provenance.claude_hooks:
            mode = "default" if mode == "ask" else mode
            if "timeout" not in hook.model_fields_set and event != "SessionEnd":
                hook = hook.model_copy(update={"timeout": _CLAUDE_TIMEOUT})
        cwd = env.cwd if hook.host else env.to_guest_path(env.cwd)
        message = {"session_id": env.run_id, "transcript_path": "/dev/null", "cwd": cwd}
        message |= {"permission_mode": mode, "hook_event_name": event}
        texts = {field: (name, self._redact(text).encode()) for field, (name, text) in transcripts.items()}
        if hook.host:
            # It gets its own copy, since a sandbox could forge the other.
            with processes.host_scratch() as folder:
                for field, (name, text) in texts.items():
                    message[field] = f"{folder}/{name}"
                    Path(message[field]).write_bytes(text)
                done = processes.run_on_host(hook, json.dumps({**message, **fields}).encode(), env, interrupt)
        else:
            message |= {field: self._write(name, text) for field, (name, text) in texts.items()}
            variables = (
                {"CLAUDE_ENV_FILE": f"{self._folder}/{self._env_file}"} if event == "SessionStart" else {}
            )
            judges = event in _JUDGING and not hook.background and hook.on_failure != "continue"
            if judges and self._hides_a_key(fields):
                return HookResult(block=_UNSEEN_KEY.format(hook.line[:200]))
            stdin = self._redact(json.dumps({**message, **fields})).encode()
            done = processes.run_in_sandbox(hook, stdin, env, interrupt, variables)
        stdout, stderr = (data.decode("utf-8-sig", "replace").strip() for data in done[1:])
        result = parsing.parse(event, hook, done[0], stdout, stderr)
        if result.failure:
            self._notify(f"{result.failure} ({hook.line[:200]})")
        elif done[0] == 0 and _FILE_ERROR.search(stderr) and hook.line not in self._warned:
            self._warned.add(hook.line)
            self._notify(
                f"a {event} hook raised no objection, but may not work: {stderr[:500]} ({hook.line[:200]})"
            )
        if result.message:
            self._notify(f"a {event} hook says: {result.message[:2000]}")
        return result

    @property
    def _secrets(self) -> list[str]:
        """As JSON spells them."""
        values = (self._env.run_config.environ.get(name, "").strip() for name in self._env.policy.secrets)
        return [json.dumps(value)[1:-1] for value in values if len(value) >= _MIN_SECRET_LENGTH]

    def _redact(self, text: str) -> str:
        """A prompt may hold a key or a secret, which the sandbox must never have."""
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return self._env.redact(text)

    def _hides_a_key(self, fields: Mapping[str, object]) -> bool:
        text = json.dumps(fields)
        return any(
            len(each) >= _MIN_KEY_LENGTH and each in text for each in (*self._secrets, *self._env.keys)
        )

    def _write(self, name: str, content: bytes) -> str:
        """Each hook gets a fresh copy, since a command could have changed the last. Returns its path."""
        path, self._has_files = f"{self._folder}/{name}", True
        if self._env.sandbox.run_unlogged(["sh", "-c", _WRITE, "sh", path], content):
            return path
        self._notify(f"cannot write {path} in the sandbox, so a hook gets no transcript")
        return ""
