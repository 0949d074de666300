import os

from support.env import put

from sandbox.filesystem import gitconfig


def as_git_reads_it(env, text):
    listing = env.host(f"git config -z --list -f {put(env.root / 'config', text)}")
    return [tuple(entry.split("\n", 1)) for entry in listing.split("\0")[:-1]]


def test_a_config_is_parsed_as_git_parses_it(env):
    text = (
        '\ufeff[CORE] Pager = "a ; b" # comment\r\n'
        "\thooksPath = one\\\n/two\n"
        '[remote "A \\" ]b"]\nurl = x\\ty ; comment\n'
        "[branch.Old]\nmerge=\n"
    )
    expected = as_git_reads_it(env, text)
    assert gitconfig.parse(gitconfig.read_text(f"{env.root}/config")) == (expected, True)
    assert len(expected) == 4


def test_text_that_git_could_read_differently_is_not_reported_as_parsed():
    texts = ["[user]\nname = a\n", "[user]\nname = a\0b\n", '[user]\nname = "a\n', "[user\n"]
    assert [gitconfig.parse(text)[1] for text in texts] == [True, False, False, False]


def test_a_rendered_value_cannot_inject_a_setting(env):
    entries = [
        ("user.name", "a\n[core]\npager = program"),
        ("user.email", 'a" # b'),
        ('remote.a"] [core] pager = program #.url', "ends in a backslash\\"),
    ]
    assert as_git_reads_it(env, gitconfig.render(entries)) == entries


def test_hostile_includes_end_without_an_error(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    put(tmp_path / "a", "[include]\npath = a\npath = fifo\npath = ~x\0\npath = 0\n[user]\nname = once\n")
    for number in range(100):
        put(tmp_path / str(number), f"[include]\npath = {number + 1}\n")
    seen = []
    assert list(gitconfig.load(f"{tmp_path}/a", seen=seen)) == [("user.name", "once")]
    assert len(seen) == len(set(seen)) == 50
