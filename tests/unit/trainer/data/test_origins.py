"""Each row names its source, and the files that its tokens come from."""

from pathlib import Path

from tests.unit.trainer.data.support import chat
from tests.unit.trainer.data.test_mixtures import corpus_of, letters, text


def assert_each_row_is_from_its_files(rows):
    for row in range(len(rows)):
        (found,) = letters(rows.batch([row]))
        names = {Path(piece.file.uri).stem for piece in rows.origin(row).pieces}
        assert {*found} & {*"XYZ"} <= names
        assert len(names) <= 2


def test_rows_cut_from_a_stream_of_several_shards(work, small_shards):
    corpus = corpus_of(work, [text(work, letter, 15) for letter in "XYZ"], evalFraction=0.2)
    assert_each_row_is_from_its_files(corpus.train)
    assert_each_row_is_from_its_files(corpus.eval)


def test_weighted_sources_of_text_and_of_chats_in_pieces(work, small_shards):
    chats = work.write("Y.jsonl", [chat("?", "Y" * 70)] * 60)
    sources = [text(work, "X", 5, weight=1), {"uri": str(chats), "weight": 1, "name": "talk"}]
    rows = corpus_of(work, sources).train
    assert_each_row_is_from_its_files(rows)
    (first,), (last,) = (rows.origin(row).pieces for row in (len(rows) - 60, len(rows) - 1))
    assert first.start == 0 < first.end < last.start < last.end == chats.stat().st_size
    assert rows.origin(len(rows) - 1).place == "data.train[1] (talk)"
