"""Reads dotenv files, as `--env-file` names and as some programs keep their settings in."""

from io import StringIO
from pathlib import Path

from sandbox.policy.config_files import ConfigFile
from sandbox.policy.files import MAX_BYTES
from sandbox.util.errors import PolicyError


def read(path: Path) -> dict[str, str]:
    """A variable can choose where a key goes, so a file that a sandbox could have changed needs trust."""
    if str(path).startswith("/dev/fd/") and path.is_fifo():  # The shell's <(COMMAND).
        with open(path, "rb") as pipe:
            if len(content := pipe.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise PolicyError(f"{path} is larger than the limit of {MAX_BYTES >> 10:,} KiB")
    else:
        content = ConfigFile.read(path, protect=False).accepted()
    try:
        return parse(content)
    except ValueError as error:
        raise PolicyError(f"{path}: {error}") from None


def parse(content: bytes, *, skips_faults: bool = False) -> dict[str, str]:
    """No variable of the host is filled in, or a cloned project's file could take any. No error quotes a line."""
    from dotenv.parser import parse_stream

    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save it as UTF-8") from None
    variables = {}
    for binding in parse_stream(StringIO(text, newline=None)):
        if binding.key and binding.value is not None:
            variables[binding.key] = binding.value
        elif (binding.key or binding.error) and not skips_faults:
            original = binding.original.string
            line = binding.original.line + original[: len(original) - len(original.lstrip())].count("\n")
            raise ValueError(f"line {line} is not NAME=VALUE; to pass a variable of yours, use -e NAME")
    return variables


def hint_to_give_again(name: str) -> str:
    return f"give it again, with --env-file or -e {name}=VALUE; to take your environment's: -e {name}"
