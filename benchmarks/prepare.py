"""Time and peak memory of preparing text, beside the bare tokenizer's batch speed.

    python -m benchmarks.prepare [--megabytes 100 1000] [--layout txt] [--tokenizer NAME]

Each size is prepared in a fresh process, from pinning to an open corpus. The bare tokenizer gets
the same documents, already in memory, through its fastest call. It runs one batch at every tenth
tick, when preparation has no work in flight, and that time is taken off the clock. So both see the
same machine.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from mptj_api.spec import DataSource, DataSpec
from mptj_trainer.data import load_tokenizer, open_corpus, pin_data, prepare
from mptj_trainer.stores.folders import Folder

MEGABYTE = 10**6
BARE_EVERY_TICKS = 10
BARE_BATCH_DOCUMENTS = 256


@dataclass
class Cost:
    seconds: float = 0
    cpu_seconds: float = 0
    size: int = 0


@dataclass(frozen=True)
class Result:
    prepared: Cost
    bare: Cost
    tokens: int
    peak_bytes: int


def documents() -> Iterator[str]:
    """Endless documents of a few kilobytes: paragraphs of Python's manual, drawn at random."""
    paragraphs = [part for text in topics.values() for part in text.split("\n\n")]
    draw = random.Random(0)
    while True:
        yield "\n\n".join(draw.choices(paragraphs, k=draw.randint(5, 45)))


def write_corpus(path: Path, size: int) -> int:
    """Write one file with so many bytes of text, and return exactly how many."""
    written, source = 0, documents()
    with path.open("w", encoding="utf-8") as file:
        while written < size:
            text = next(source)
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else text)
            written += len(text.encode())
    return written


class BareTokenizer:
    """Tokenizes one batch at some of its calls, and adds up what that costs."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = Tokenizer.from_str(backend.to_str())
        source = documents()
        self._batches = cycle([list(islice(source, BARE_BATCH_DOCUMENTS)) for _ in range(8)])
        self._ticks = 0
        self.cost = Cost()
        self._encode(next(self._batches))

    def tick(self) -> None:
        if self._ticks % BARE_EVERY_TICKS == 0:
            batch = next(self._batches)
            self.cost.size += sum(len(text.encode()) for text in batch)
            began, cpu_began = time.perf_counter(), time.process_time()
            self._encode(batch)
            self.cost.seconds += time.perf_counter() - began
            self.cost.cpu_seconds += time.process_time() - cpu_began
        self._ticks += 1

    def _encode(self, batch: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(batch, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]


def measure(tokenizer_folder: Path, layout: str, megabytes: int) -> Result:
    tokenizer = load_tokenizer(tokenizer_folder, trust_remote_code=False, chat_template=None)
    bare = BareTokenizer(tokenizer.backend_tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        path, cache = Path(scratch, f"corpus.{layout}"), Folder.at(f"{scratch}/cache")
        size = write_corpus(path, megabytes * MEGABYTE)
        spec = DataSpec(train=[DataSource(uri=str(path))])
        began, cpu_began = time.perf_counter(), time.process_time()
        pinned = pin_data(spec)
        prepare(spec, pinned, tokenizer, cache, part=0, parts=1, tick=bare.tick)
        corpus = open_corpus(spec, pinned, tokenizer, cache)
        seconds = time.perf_counter() - began - bare.cost.seconds
        cpu_seconds = time.process_time() - cpu_began - bare.cost.cpu_seconds
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return Result(Cost(seconds, cpu_seconds, size), bare.cost, corpus.counts.tokens, peak)


def describe(result: Result) -> list[str]:
    ours, bare = result.prepared, result.bare
    return [
        f"{ours.size / MEGABYTE:,.0f}",
        f"{result.tokens:,}",
        f"{ours.seconds:.1f}",
        f"{result.peak_bytes / MEGABYTE:,.0f}",
        f"{ours.size / ours.seconds / MEGABYTE:.2f}",
        f"{bare.size / bare.seconds / MEGABYTE:.2f}",
        f"{ours.size / ours.seconds / (bare.size / bare.seconds):.0%}",
        f"{ours.size / ours.cpu_seconds / (bare.size / bare.cpu_seconds):.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--layout", choices=["jsonl", "txt"], default="jsonl")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    folder = Path(snapshot_download(args.tokenizer, allow_patterns=["config.json", "tokenizer*"]))
    row = "{:>8} {:>13} {:>8} {:>8} {:>7} {:>10} {:>8} {:>12}".format
    print(f"{args.tokenizer}, one .{args.layout} file, {multiprocessing.cpu_count()} cores")
    print(
        row(
            "text MB", "tokens", "seconds", "peak MB", "MB/s", "bare MB/s", "of bare", "by CPU time"
        )
    )
    for megabytes in args.megabytes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(measure, folder, args.layout, megabytes).result()
        print(row(*describe(result)), flush=True)


if __name__ == "__main__":
    main()
