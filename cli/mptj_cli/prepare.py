"""`mptj prepare`: filling the token cache with no ranks and no model, and showing what is in it."""

import tempfile
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from mptj_api import uris
from mptj_api.spec import JobSpec
from mptj_trainer import data
from mptj_trainer.data import IGNORED, Corpus
from mptj_trainer.model.definition import Origin
from mptj_trainer.output.run import cache_folder
from mptj_trainer.stores import refusals

_SAMPLE_TOKENS = 200
_OPEN, _CLOSE = "[[", "]]"
_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code not in (9, 10)
}


def prepare(spec: JobSpec, console: Console) -> None:
    cache = cache_folder(spec)
    with tempfile.TemporaryDirectory() as scratch:
        with console.status("Tokenizing"), refusals.writing(cache):
            tokenizer = Origin(spec, Path(scratch)).tokenizer()
            inputs = spec.data, data.pin_data(spec.data), tokenizer, cache
            data.prepare(*inputs, part=0, parts=1, tick=lambda: None)
            corpus = data.open_corpus(*inputs)
        show_corpus(corpus, tokenizer, console)
    console.print(f"The cache is in {uris.redact(cache.uri)}", markup=False, highlight=False)


def show_corpus(corpus: Corpus, tokenizer: PreTrainedTokenizerBase, console: Console) -> None:
    """Print the counts, every record that was dropped or cut, and the start of the first row."""
    console.print(_counts(corpus))
    findings = [finding.describe() for finding in corpus.counts.findings]
    for warning in findings + corpus.file_warnings:
        console.print()
        console.print(Text(warning.translate(_CONTROLS), "yellow"), soft_wrap=True)
    console.print()
    console.print(Text(f"The first row. Tokens inside {_OPEN} {_CLOSE} are trained.", "bold"))
    console.print(_sample(corpus, tokenizer), soft_wrap=True)


def _counts(corpus: Corpus) -> Table:
    counts = corpus.counts
    table = Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(justify="right")
    for name, value in {
        "Records": counts.records,
        "Truncated": counts.truncated,
        "Dropped": counts.dropped,
        "Tokens": counts.tokens,
        "Trained tokens": counts.trained_tokens,
        "Training rows": len(corpus.train),
        "Evaluation rows": len(corpus.eval or ()),
    }.items():
        table.add_row(name, f"{value:,}")
    return table


def _sample(corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> Text:
    tokens = _first_row(corpus)
    # However long the prompt is, go on until something trained is in sight.
    end = next(at for at, (_, trained) in enumerate(tokens) if trained) + _SAMPLE_TOKENS
    sample = Text()
    for trained, run in groupby(tokens[:end], key=lambda token: token[1]):
        words = str(tokenizer.decode([token for token, _ in run])).translate(_CONTROLS)
        sample.append(
            f"{_OPEN}{words}{_CLOSE}" if trained else words, "green" if trained else "dim"
        )
    return sample.append(" ..." if tokens[end:] else "")


def _first_row(corpus: Corpus) -> list[tuple[int, bool]]:
    """Each token, and whether it is trained. A chat's last one shows only among the targets."""
    batch = corpus.train.batch([0])
    tokens = []
    for at in range(batch.tokens):
        opens = at == 0 or (batch.positions is not None and batch.positions[0, at] == 0)
        if opens or batch.targets[0, at - 1] == IGNORED:
            tokens.append((int(batch.inputs[0, at]), False))
        if batch.targets[0, at] != IGNORED:
            tokens.append((int(batch.targets[0, at]), True))
    return tokens
