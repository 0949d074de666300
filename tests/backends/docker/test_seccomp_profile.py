"""tests/conformance/test_system_calls.py tries the whole profile on the kernel."""

from sandbox.backends.docker.seccomp_profile import masks_excluding


def test_masks_cover_every_number_but_the_given_ones():
    masks = list(masks_excluding({0x5412, 0x541C}))
    for number in (*range(0x5400, 0x5430), 0, 0x80005412, 0xFFFFFFFF):
        assert sum(number & mask == value for mask, value in masks) == (number not in (0x5412, 0x541C))
