import os

from hypothesis import given
from hypothesis import strategies as st

from sandbox.util.pathnames import ancestors, folders_above, topmost_of, trace, within

PATHS = st.lists(st.sampled_from(["/a", "/ab", "/b"]), min_size=1, max_size=4).map("".join)


def test_a_trace_agrees_with_realpath_and_lists_every_symlink(env):
    env.host("mkdir -p a/b; ln -s a/b relative; ln -s $PWD/relative absolute")
    path = f"{env.work}/absolute/../missing"
    assert trace(path).real == os.path.realpath(path) == f"{env.work}/a/missing"
    assert [os.path.basename(link) for link, _ in trace(path).links] == ["absolute", "relative"]


def test_a_symlink_loop_is_followed_only_as_far_as_the_kernel_would(tmp_path, monkeypatch):
    (tmp_path / "loop").symlink_to("loop")
    # With a finite supply of answers, a missing limit fails the test and does not hang it.
    targets = iter(["loop"] * 100)
    with monkeypatch.context() as patch:
        patch.setattr(os, "readlink", lambda _: next(targets))
        links = trace(f"{tmp_path}/loop").links
    assert len(links) == 40


@given(st.lists(PATHS), PATHS)
def test_the_lookups_for_many_paths_agree_with_those_for_one(folders, path):
    assert folders_above(folders) == {above for folder in folders for above in ancestors(folder)}
    assert topmost_of(folders)(path) == min((f for f in folders if within(path, f)), key=len, default=None)
