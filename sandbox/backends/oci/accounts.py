"""The users and groups of an image, from its own /etc/passwd and /etc/group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from sandbox.util.errors import PolicyError

MAX_BYTES = 1 << 20  # What follows in either file is not read.


@dataclass(frozen=True)
class Accounts:
    users: list[tuple[str, int, int, str]]  # Name, uid, gid and home.
    groups: list[tuple[str, int]]

    @classmethod
    def parse(cls, passwd: bytes, group: bytes) -> Self:
        users = [
            (row[0], int(row[2]), int(row[3]), row[5] if row[5].startswith("/") else "/")
            for row in _rows(passwd)
            if len(row) > 5 and _is_id(row[2]) and _is_id(row[3]) and len(row[5]) < 1024
        ]
        return cls(users, [(row[0], int(row[2])) for row in _rows(group) if len(row) > 2 and _is_id(row[2])])

    def resolve(self, account: str) -> tuple[int, int, str]:
        """The uid, gid and home for NAME or UID, and perhaps :GROUP. As with Docker, a new uid is in group 0."""
        user, _, group = account.partition(":")
        number = _number(user)
        rows = (row[1:] for row in self.users if (row[0] == user if number is None else row[1] == number))
        found = next(rows, None if number is None else (number, 0, "/"))
        if found is None:
            raise PolicyError(f"the image has no user {user}: name one in its /etc/passwd, or give a number")
        gid = _number(group) if group else found[1]
        gid = next((row[1] for row in self.groups if row[0] == group), None) if gid is None else gid
        if gid is None:
            raise PolicyError(f"the image has no group {group}: name one in its /etc/group, or give a number")
        return found[0], gid, found[2]


def _number(text: str) -> int | None:
    return 0 if text == "root" else int(text) if _is_id(text) else None


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= 0x7FFFFFFF


def _rows(content: bytes) -> Iterator[list[str]]:
    lines = (line.strip() for line in content.decode(errors="replace").split("\n"))
    return (line.split(":") for line in lines if line.isprintable() and not line.startswith("#"))
