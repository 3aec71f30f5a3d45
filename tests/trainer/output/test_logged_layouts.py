"""The history names each step's layout, and its readers take the widths as numbers."""

import io

from rich.console import Console

from mptj_cli.compare.command import compare
from mptj_trainer.output.sinks.reading import HistoryReader
from mptj_trainer.stores.folders import Folder
from tests.trainer import plants
from tests.trainer.harness import column, history, play_round


def test_each_line_has_the_layout_that_took_its_step(new_spec):
    spec = new_spec(training={"steps": 4})
    split = spec.but(sharding=spec.sharding.but(context_parallel=2))
    first, _ = play_round(split, plants.stop_after(1), workers=2)
    assert first.ending.reason == "Stopped", first.ending
    done = len(history(spec))
    play_round(spec)
    layouts = [{"data": 1, "context": width, "expert": 1} for width in (2, 1)]
    assert 0 < done < 4
    assert column(spec, "layout") == layouts[:1] * done + layouts[1:] * (4 - done)

    logged = HistoryReader(Folder.at(spec.output.uri)).read()
    assert [step.numbers["layout/context"] for step in logged] == column(spec, "world_size")
    for metric in ("loss", "layout/context"):
        compare([spec.output.uri], {}, metric, console := Console(file=io.StringIO(), width=80))
        assert metric in console.file.getvalue()
