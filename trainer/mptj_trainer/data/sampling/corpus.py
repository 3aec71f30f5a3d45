"""The prepared data of a run, and the account of what became of its records."""

from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from transformers import PreTrainedTokenizerBase

from mptj_api import uris
from mptj_api.errors import BadInputError
from mptj_api.spec import DataSpec
from mptj_trainer.data.cache.blocks import Words
from mptj_trainer.data.cache.shards import Shard, plan_shards
from mptj_trainer.data.cache.token_cache import Summary, TokenCache
from mptj_trainer.data.files.opening import PinnedFile
from mptj_trainer.data.files.pinning import PinnedData
from mptj_trainer.data.findings import MAX_PLACES, Effect, Finding
from mptj_trainer.data.sampling.order import Holdout
from mptj_trainer.data.sampling.rows import Rows
from mptj_trainer.stores.folders import Folder

_PLACES_IN_A_WARNING = 50
_THREADS = 16


@dataclass(frozen=True)
class Counts:
    """Totals over the training and the evaluation data."""

    records: int
    """Documents and chats that were read, the dropped ones included."""
    rows: int
    tokens: int
    trained_tokens: int
    truncated: int
    dropped: int
    findings: list[Finding]
    """Each reason for dropping or truncating, and each note, with its files and lines."""


@dataclass(frozen=True)
class Corpus:
    train: Rows
    eval: Rows | None
    counts: Counts
    file_warnings: list[str]
    max_token_id: int
    isolated: bool
    """Whether rows hold several chats, which must not attend to each other."""

    @property
    def warnings(self) -> list[str]:
        """All that the user should be told."""
        findings = [finding.describe(_PLACES_IN_A_WARNING) for finding in self.counts.findings]
        return findings + self.file_warnings


def open_corpus(
    spec: DataSpec, pinned: PinnedData, tokenizer: PreTrainedTokenizerBase, cache: Folder
) -> Corpus:
    """Open what `prepare` left in the cache, once every part is done."""
    store = TokenCache(cache, spec, tokenizer)
    files = {"train": pinned.train, "eval": pinned.eval}
    splits = {name: _Split(store, own, spec.sequence_length) for name, own in files.items() if own}
    shards = [pair for split in splits.values() for pair in split.shards]
    summaries = [summary for _, summary in shards]
    isolated = any(summary.shared_rows for summary in summaries)
    rows = {}
    for name, split in splits.items():
        if not split.count:
            reasons = [finding.describe(most=5) for finding in _findings(split.shards)]
            raise BadInputError("\n".join([f"data.{name} has no tokens to predict.", *reasons]))
        remote = cache.local_path is None
        rows[name] = Rows(split.count, split.read, spec.sequence_length, isolated, remote)
    if spec.eval_fraction is not None:
        rows["train"], rows["eval"] = _hold_out(rows["train"], spec.eval_fraction)
    findings = _findings(shards)
    counts = Counts(
        records=sum(summary.records for summary in summaries),
        rows=sum(map(len, rows.values())),
        tokens=sum(summary.tokens for summary in summaries),
        trained_tokens=sum(summary.trained for summary in summaries),
        truncated=sum(found.count for found in findings if found.effect == "truncated"),
        dropped=sum(found.count for found in findings if found.effect == "dropped"),
        findings=findings,
    )
    largest = max(summary.max_token_id for summary in summaries)
    return Corpus(
        rows["train"], rows.get("eval"), counts, _file_warnings(pinned), largest, isolated
    )


class _Split:
    """The rows of some files: first those cut from all their shards' streams, then the stored."""

    def __init__(self, cache: TokenCache, files: Sequence[PinnedFile], length: int) -> None:
        self._cache, self._length = cache, length
        planned = plan_shards(files)
        with ThreadPoolExecutor(_THREADS) as pool:
            self.shards = list(zip(planned, pool.map(self._summary, planned), strict=True))
        summaries = [summary for _, summary in self.shards]
        self._token_edges = [0, *accumulate(s.words.get("stream", 0) for s in summaries)]
        cut_rows = -(-max(0, self._token_edges[-1] - 1) // length)
        self._row_edges = list(accumulate((s.rows for s in summaries), initial=cut_rows))
        self.count = self._row_edges[-1]

    def read(self, row: int) -> Words:
        if row < self._row_edges[0]:
            start = row * self._length
            return self._stream(start, min(start + self._length + 1, self._token_edges[-1]))
        index = bisect_right(self._row_edges, row) - 1
        entry = 4 * (row - self._row_edges[index])
        start, end = self._cache.read(*self.shards[index], "index", entry, entry + 4).view("<u8")
        return self._cache.read(*self.shards[index], "rows", int(start), int(end))

    def _stream(self, start: int, end: int) -> Words:
        parts = []
        while start < end:
            index = bisect_right(self._token_edges, start) - 1
            base, stop = self._token_edges[index], min(end, self._token_edges[index + 1])
            parts.append(self._cache.read(*self.shards[index], "stream", start - base, stop - base))
            start = stop
        return np.concatenate(parts)

    def _summary(self, shard: Shard) -> Summary:
        if (summary := self._cache.summary(shard)) is None:
            raise self._cache.damaged(shard.key)
        return summary


def _hold_out(rows: Rows, fraction: float) -> tuple[Rows, Rows]:
    if len(rows) < 2:
        raise BadInputError(
            "data.train fills only one row, so data.evalFraction would leave none to train on. "
            "Add data, lower data.sequenceLength, or remove data.evalFraction."
        )
    split = Holdout(len(rows), min(max(1, round(len(rows) * fraction)), len(rows) - 1))
    kept = rows.subset(split.total - split.held, split.kept_row)
    return kept, rows.subset(split.held, split.held_row)


def _findings(shards: list[tuple[Shard, Summary]]) -> list[Finding]:
    found: dict[tuple[Effect, str], Finding] = {}
    lines_before = 0
    for shard, summary in shards:
        if shard.pieces[0].start == 0:
            lines_before = 0
        for entry in summary.entries:
            key = entry.effect, entry.reason
            known = found.get(key, Finding(*key, count=0, places=[]))
            places = [
                (shard.pieces[piece].file.uri, lines_before + line)
                for piece, line in entry.places[: MAX_PLACES - len(known.places)]
            ]
            found[key] = replace(
                known, count=known.count + entry.count, places=known.places + places
            )
        lines_before += summary.lines
    return sorted(found.values(), key=lambda finding: (finding.effect, -finding.count))


def _file_warnings(pinned: PinnedData) -> list[str]:
    trained = {file.signature for file in pinned.train}
    leaked = [file.uri for file in pinned.eval if file.signature in trained]
    problems = {
        "Not read, as they don't look like data (a glob reads all that it names)": pinned.skipped,
        "Evaluation data that is also trained on": leaked,
    }
    return [
        f"{problem}: {', '.join(map(uris.redact, files[:5]))}"
        + (f" and {len(files) - 5:,} more" if files[5:] else "")
        for problem, files in problems.items()
        if files
    ]
