from sandbox_first_agent.core.live_output import LiveStream


def test_a_character_or_a_key_that_is_split_between_reads_is_put_together():
    stream, data = LiveStream(["sk-0123456789"]), "é sk-0123456789 sk-01".encode()
    pieces = [stream.piece(bytes([byte])) for byte in data]
    assert "".join(pieces) == "é [secret] " and stream.piece(b"\xc3", last=True) == "sk-01\ufffd"


def test_a_flood_is_thinned_out_and_its_latest_lines_are_still_shown():
    stream = LiveStream([])
    pieces = [stream.piece(b"y\n" * 10_000 + b"%d" % number) for number in range(600)]
    assert sum(map(len, pieces)) < 300_000 and pieces[-1].endswith("599") and "not shown" in pieces[-1]
