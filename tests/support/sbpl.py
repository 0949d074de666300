"""An evaluator for the subset of Seatbelt's profile language (SBPL) that we generate. Anything else is an error."""

import re
from fnmatch import fnmatchcase

_TOKEN = re.compile(r';[^\n]*|#?"[^"]*"|[()]|[^\s()]+')
# Each of these appears in profiles that Apple, Chromium or Codex ship.
OPERATIONS = {
    *("default", "process-exec", "process-fork", "process-info*", "signal", "sysctl-read", "sysctl-write"),
    *("mach-lookup", "ipc-posix-sem", "ipc-posix-shm*", "pseudo-tty", "file-read*", "file-read-metadata"),
    *("file-write*", "file-write-data", "file-write-unlink", "file-ioctl", "file-map-executable"),
    *("network-outbound", "network-inbound", "network-bind", "system-socket"),
    *("system-fcntl", "file-clone", "nvram*", "iokit-get-properties"),
    *("ipc-posix-shm-read-data", "ipc-posix-shm-write-create", "ipc-posix-shm-write-unlink"),
}
# What `(deny default)` leaves allowed. So is the lookup of an XPC service, whose subject here is "xpc NAME".
_NOT_BY_DEFAULT = ("process-info", "nvram", "iokit-get-properties", "system-fcntl", "file-clone")


def parse(text):
    stack = [[]]
    for token in _TOKEN.findall(text):
        if token == "(":
            stack.append([])
        elif token == ")":
            stack[-2].append(stack.pop())
        elif token[0] != ";":
            stack[-1].append(token.lstrip("#").strip('"'))
    [forms] = stack
    return forms


class Evaluator:
    def __init__(self, command):
        """`command` is the argument list for sandbox-exec."""
        self.parameters = dict(word[2:].split("=", 1) for word in command if word.startswith("-D"))
        version, *self.rules = parse(command[command.index("-p") + 1])
        assert version == ["version", "1"]

    @classmethod
    def of(cls, text, parameters):
        return cls(["-p", text, *(f"-D{name}={value}" for name, value in parameters.items())])

    def allows(self, operation, subject="", folder=False):
        verdict = True
        default = None if operation.startswith(_NOT_BY_DEFAULT) or subject.startswith("xpc ") else "default"
        for action, *rest in self.rules:
            names = [word for word in rest if isinstance(word, str)]
            assert action in ("allow", "deny") and set(names) <= OPERATIONS, names
            matched = [self._matches(form, subject, folder) for form in rest if isinstance(form, list)]
            if any(name == default or fnmatchcase(operation, name) for name in names) and any(
                matched or [True]
            ):
                verdict = action == "allow"
        return verdict

    def _matches(self, form, subject, folder=False):
        kind, *values = form
        if kind == "require-all":
            return all(self._matches(value, subject) for value in values)
        if kind in ("local", "remote"):
            protocol, where = values
            return (
                self._matches(where, subject)
                if protocol == "unix-socket"
                else subject == f"{protocol} {where}"
            )
        values = [self.parameters[value[1]] if isinstance(value, list) else value for value in values]
        if kind == "vnode-type":
            assert values == ["DIRECTORY"]
            return folder
        if kind == "xpc-service-name-prefix":
            return subject.startswith(tuple(f"xpc {value}" for value in values))
        if kind == "subpath":
            return any(f"{subject}/".startswith(f"{value}/") for value in values)
        if kind == "regex":
            return any(re.search(value, subject) for value in values)
        if kind in ("sysctl-name-prefix", "ipc-posix-name-prefix"):
            return subject.startswith(tuple(values))
        exact = (
            "literal",
            "global-name",
            "sysctl-name",
            "target",
            "extension",
            "socket-domain",
            "fcntl-command",
        )
        assert kind in exact, kind
        return subject in values
