import subprocess

from hypothesis import given
from hypothesis import strategies as st

from sandbox.filesystem import gitconfig
from sandbox.filesystem.gitconfig_edit import with_values

LINES = [
    *(
        "[core]",
        "[Core] bare = false",
        '[branch "a.b"] # note',
        '[branch "c"]',
        "[x][core]",
        "",
        "; comment \\",
    ),
    *(
        "\tbare = true",
        "\tmerge = one \\\n two",
        "\tMerge",
        "\tnext = 1",
        '\tremote = "a;b" # note',
        "a = b\\\\",
    ),
]
KEYS = ["core.bare", "core.next", "branch.a.b.merge", "branch.c.remote", 'branch.q"\\.merge']


def by_key(entries):
    return {key: [value for name, value in entries if name == key] for key, _ in entries}


@given(
    st.lists(st.sampled_from(LINES), max_size=8),
    st.dictionaries(st.sampled_from(KEYS), st.lists(st.text('a "\\\n#[]=', max_size=5), max_size=2)),
    st.sampled_from(["", "\n"]),
)
def test_git_reads_the_new_values_and_all_the_others_as_they_were(lines, values, end):
    text = "\n".join(["[first]", *lines]) + end
    expected = {key: new for key, new in (by_key(gitconfig.parse(text)[0]) | values).items() if new}
    listed = subprocess.run(
        ["git", "config", "-f", "-", "-lz"],
        input=with_values(text, values),
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    entries = [(*item.split("\n", 1), "true")[:2] for item in listed.split("\0")[:-1]]
    assert by_key(entries) == expected


def test_comments_stay_and_an_emptied_section_goes():
    text = '# mine\n[core]\n\tbare = false ; why\n[branch "old"]\n\tremote = origin\n'
    edited = with_values(text, {"branch.old.remote": [], "core.eol": ["lf"], "branch.new.remote": ["origin"]})
    assert edited == '# mine\n[core]\n\tbare = false ; why\n\teol = lf\n[branch "new"]\n\tremote = origin\n'
