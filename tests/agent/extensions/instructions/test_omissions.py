from sandbox_first_agent.extensions.instructions.omissions import Omissions


def test_notices_of_one_kind_share_a_line_and_come_once():
    shown = []
    omissions = Omissions("/w", shown.append)
    for _ in range(2):
        for name in ("a", "b\n"):
            omissions.skip(f"/w/{name}", "why\ncure")
            omissions.add("unused", f"/w/{name}", "model")
        omissions.add("unused", "/w/c", "color")
        omissions.flush()
    assert shown == ["passed over, as why: a, b\\n\ncure", "unused: model (a, b\\n), color (c)"]
