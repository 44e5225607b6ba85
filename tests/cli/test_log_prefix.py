import re

from hypothesis import given
from hypothesis import strategies as st

from rpcdist._launch.log_prefix import LinePrefixer

writes = st.lists(st.tuples(st.integers(0, 2), st.lists(st.sampled_from(b"ab\xff\n")).map(bytes)))


@given(writes)
def test_lines_come_out_whole_however_they_are_cut_and_interleaved(writes):
    prefixer = LinePrefixer()
    shown = b"".join(prefixer.feed(rank, data) for rank, data in writes)
    shown += b"".join(prefixer.release(rank) + prefixer.end_line() for rank in range(3))
    assert re.fullmatch(rb"(\[rank \d\] [^[\n]*\n)*", shown)
    for rank in range(3):
        written = b"".join(data for writer, data in writes if writer == rank)
        assert re.findall(rb"\[rank %d\] (.*)\n" % rank, shown) == written.splitlines()


def test_a_released_line_goes_on_unless_another_rank_cuts_in():
    prefixer = LinePrefixer()
    assert prefixer.feed(0, b"wait") + prefixer.release(0) == b"[rank 0] wait"
    assert prefixer.feed(0, b"..") + prefixer.release(0) == b".."
    assert prefixer.feed(1, b"hi\n") == b"\n[rank 1] hi\n"
    assert prefixer.feed(0, b"done\n") == b"[rank 0] done\n"


def test_a_progress_bar_is_redrawn_in_place():
    prefixer = LinePrefixer()
    assert prefixer.feed(0, b"10%\r20%\r") == b"[rank 0] 10%\r[rank 0] 20%\r"
    assert prefixer.feed(0, b"\n") == b"\n"
