import os

from sandbox.util.pathnames import trace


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
