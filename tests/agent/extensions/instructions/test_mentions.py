from support.env import SECRET, put


def test_files_folders_and_lines_are_attached_as_far_as_the_rules_allow(env, start_agent):
    put(env.work / "a b.txt", "spaced")
    put(env.work / "lines", "one\ntwo\nthree\nfour\n")
    put(env.work / "src/deep/x.py", "")
    chat = start_agent(permissions={"deny": ["Read(late)"]})
    put(env.work / "late", SECRET)
    _, text = chat.turn('see @"a b.txt", @lines#L2-3 @src/ @late @~/.ssh/id_ed25519 @gone.py @alice `@lines`')
    assert "spaced" in text and "2\ttwo\n3\tthree" in text and "src/deep/x.py" in text
    assert SECRET not in text and "\tone" not in text and "\tfour" not in text
    assert [notice.partition(":")[0] for notice in chat.notices] == ["@late", "@~/.ssh/id_ed25519, @gone.py"]
    _, text = chat.turn(" ".join(f"@lines:1-{end}" for end in range(1, 23)))
    assert text.count("1\tone") == 20 and chat.notices[-1].startswith(
        "@lines:1-21, @lines:1-22: not attached"
    )
