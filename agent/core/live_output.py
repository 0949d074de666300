"""Shows a command's output while it runs, at a rate that an interface can bear."""

import codecs
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from sandbox.runtime.capture import Capture
from sandbox.runtime.process import Process, Result

_INTERVAL_SECONDS = 0.1
# Characters of one stream in one interval. The lower limit applies once the burst has been shown.
_BURST, _PIECE, _PIECE_AFTER_BURST = 100_000, 8000, 200


class LiveStream:
    """Turns one stream's bytes into pieces of text. A character or a key may be split between two reads."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys, self._held, self._shown = keys, "", 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def piece(self, data: bytes, *, last: bool = False) -> str:
        text = self._held + self._decoder.decode(data, last)
        for key in self._keys:
            text = text.replace(key, "[secret]")
        starts = (n for key in self._keys for n in range(len(key)) if text.endswith(key[:n]))
        end = len(text) - (0 if last else max(starts, default=0))
        text, self._held = text[:end], text[end:]
        if len(text) > (limit := _PIECE if self._shown < _BURST else _PIECE_AFTER_BURST):
            text = f"\n[... {len(text) - limit:,} characters not shown ...]\n{text[-limit:]}"
        self._shown += len(text)
        return text


def wait_showing(
    process: Process[bytes], show: Callable[[str], None], keys: Sequence[str], max_bytes: int
) -> Result[bytes]:
    """Like `process.wait`. The result still has the output that was shown."""
    streams, captures = [LiveStream(keys) for _ in range(2)], [Capture(max_bytes) for _ in range(2)]
    result = None
    try:
        while not result:
            with suppress(TimeoutError):
                result = process.wait(_INTERVAL_SECONDS)
            new = (result.stdout, result.stderr) if result else process.read()
            for stream, capture, data in zip(streams, captures, new, strict=True):
                capture.add(data)
                if text := stream.piece(data, last=bool(result)):
                    show(text)
    except BaseException:  # Such as a closed pipe to the interface.
        process.kill()
        raise
    stdout, stderr = captures
    truncated = stdout.truncated or stderr.truncated
    return replace(result, stdout=stdout.value(), stderr=stderr.value(), truncated=truncated)
