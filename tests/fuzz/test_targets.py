"""Fuzzing takes long, so scripts/test-slow does it. This runs each target on its seeds, and on mutations of them."""

import random

import pytest
from fuzz.targets import TARGETS

MUTATIONS = 200


def mutate(chance: random.Random, seeds: list[bytes]) -> bytes:
    data = bytearray(chance.choice(seeds))
    for _ in range(chance.randint(1, 3)):
        start, other = chance.randrange(len(data) + 1), chance.choice(seeds)
        spliced = other[chance.randrange(len(other)) :][: chance.randint(1, 30)]
        data[start : start + chance.choice((0, 1, 1, 4))] = chance.choice((b"", chance.randbytes(1), spliced))
    return bytes(data)


def check(name: str, data: bytes) -> None:
    try:
        TARGETS[name].check(data)
    except Exception as error:
        error.add_note(f"input: {data!r}")
        raise


@pytest.mark.parametrize("name", TARGETS)
def test_seeds(name):
    for data in (b"", *TARGETS[name].seeds):
        check(name, data)


@pytest.mark.parametrize("name", TARGETS)
def test_mutations(name):
    chance = random.Random(name)
    for _ in range(MUTATIONS):
        check(name, mutate(chance, TARGETS[name].seeds))
