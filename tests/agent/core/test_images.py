from base64 import b64decode

import pytest
from sandbox_first_agent.core.images import MAX_BYTES, image_of
from support.pictures import ANIMATED, STILL, TOO_WIDE


@pytest.mark.parametrize("name", STILL)
def test_an_image_is_known_by_its_bytes_and_refused_if_it_is_cut_short(name):
    content = STILL[name]
    image = image_of(content)
    assert (image.media_type, image.size) == (f"image/{name.split()[0]}", (3, 2))
    assert b64decode(image.base64) == content
    for length in range(16, len(content)):
        with pytest.raises(ValueError, match="cut short"):
            image_of(content[:length])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (ANIMATED["gif"], "animated"),
        (ANIMATED["webp"], "animated"),
        (TOO_WIDE, "8001x1"),
        (STILL["png"] + bytes(MAX_BYTES), "bytes, over the limit"),
        (STILL["png"].replace(b"IDATx", b"IDATy"), "damaged"),
    ],
    ids=range(5),
)
def test_an_image_that_a_provider_would_reject_is_refused(content, reason):
    with pytest.raises(ValueError, match=reason):
        image_of(content)


@pytest.mark.parametrize("content", [b"", b"GIF89a is a format", b"RIFF\0\0\0\0WAVE", b"<svg/>"])
def test_other_content_is_no_image(content):
    assert image_of(content) is None
