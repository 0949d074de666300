"""Runs a command line. This is the one place where errors become messages."""

import gc
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from sandbox.cli.forkserver.client import WARM_COMMANDS
from sandbox.cli.parameters import parse_plain
from sandbox.policy import light_models
from sandbox.util import fork
from sandbox.util.errors import FAILED, SandboxError, require_supported_system
from sandbox.util.text import say

_PLAIN_COMMANDS = ("exec", "shell")


def run(arguments: list[str], job_control: object = None) -> int:
    """Run one command line and return its exit status. A fork server's worker passes its own `JobControl`."""
    try:
        require_supported_system()
        status = _invoke(arguments or ["--help"], job_control)
        if sys.stdout:
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Otherwise Python complains when it flushes at exit.
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SandboxError as error:
        say(str(error))
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception:  # A bug of ours must not be mistaken for the command's own exit status.
        import traceback

        say(f"internal error; please report it\n{traceback.format_exc()}")
    finally:  # The callers end with `os._exit`, which would lose what was printed before a failure.
        with suppress(OSError, AttributeError):  # There is no sys.stdout if it was closed at the start.
            sys.stdout.flush()
    return FAILED


def _invoke(arguments: list[str], job_control: object) -> int:
    if arguments[0] in _PLAIN_COMMANDS:
        command = import_module(f"sandbox.cli.{arguments[0]}").command
        if invocation := parse_plain(command, arguments[1:], job_control):
            return int(command(invocation=invocation, **invocation.values))
    from sandbox.cli import commands

    return commands.invoke(arguments, job_control)


def main() -> NoReturn:
    # Fill any closed standard descriptor, or the next file that we open would be taken for that stream.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    light_models.in_use = bool(sys.argv[1:]) and sys.argv[1] in WARM_COMMANDS
    status = run(sys.argv[1:])
    if "sandbox.cli.commands" not in sys.modules:
        # End as a fork server's worker does, without freeing each module.
        fork.reap_killed()
        os._exit(status)
    gc.freeze()  # This skips a garbage collection over every object at exit.
    sys.exit(status)
