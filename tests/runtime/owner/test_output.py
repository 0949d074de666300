from hypothesis import given
from hypothesis import strategies as st

from sandbox.runtime.owner.output import RecentOutput


@given(
    st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 5, 5000, 1 << 17])), max_size=12),
    st.floats(0, 1),
)
def test_a_reader_gets_all_that_is_kept_after_its_offset_in_order(writes, share):
    output, whole = RecentOutput(), b""
    for number, (stream, size) in enumerate(writes):
        output.add(stream, data := bytes([2 * number + stream]) * size)
        whole += data
    offset = int(share * len(whole))
    chunks = output.since(offset)
    assert b"".join(data for _, data in chunks) == whole[max(offset, output.start) :]
    assert all(data[-1] % 2 == data[0] % 2 == stream for stream, data in chunks)
    assert output.end - output.start <= 1 << 18


def test_many_tiny_chunks_are_bounded_too():
    output = RecentOutput()
    for number in range(10_000):
        output.add(number % 2, b"x")
    assert len(output.since(0)) == 2000
