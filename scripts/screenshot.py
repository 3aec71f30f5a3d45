"""Save what `mptj watch` shows of a real job: `python -m scripts.screenshot NAME --step N`.

Start it with the job, as the plots hold only the steps that it has seen.
"""

import argparse
import io
import re
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI

from mptj_api.errors import BadInputError
from mptj_cli.watch.feed import follow
from mptj_cli.watch.state import Watched
from mptj_cli.watch.view import JobView

COLUMNS, ROWS = 100, 28
_PLOT_ROW = re.compile(r">[^<>\u2800-\u28ff]*[\u2800-\u28ff][^<>]*</text>")
# rich's own template loads a font from the web.
_TEMPLATE = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg" role="img">
<style>
.{unique_id}-matrix {{
  font: {char_height}px Menlo, "DejaVu Sans Mono", Consolas, monospace;
  white-space: pre;
}}
.{unique_id}-title {{ font: bold 18px Arial, "DejaVu Sans", sans-serif }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">
{backgrounds}
<g class="{unique_id}-matrix">{matrix}</g>
</g>
</svg>
"""


def picture(job: Watched) -> str:
    console = Console(
        file=io.StringIO(),
        width=COLUMNS,
        height=ROWS,
        record=True,
        force_terminal=True,
        color_system="truecolor",
        no_color=False,
    )
    console.print(JobView(job))
    svg = console.export_svg(title=f"mptj watch {job.name}", theme=MONOKAI, code_format=_TEMPLATE)
    # Braille often comes from a fallback font, whose cells are not as wide as a space.
    return _PLOT_ROW.sub(lambda row: row[0].replace("&#160;", "\N{BRAILLE PATTERN BLANK}"), svg)


def job_at(step: int, name: str, namespace: str | None, context: str | None) -> Watched:
    for job in follow(name, namespace, context):
        if job.status.progress and job.status.progress.step >= step:
            return job
    raise BadInputError(f"{name} ended before step {step}. Choose an earlier --step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--step", type=int, required=True, help="save once the job is this far")
    parser.add_argument("--namespace", "-n")
    parser.add_argument("--context")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/watch.svg")
    args = parser.parse_args()
    try:
        job = job_at(args.step, args.name, args.namespace, args.context)
    except BadInputError as error:
        sys.exit(f"error: {error}")
    args.output.write_text(picture(job), encoding="utf-8")


if __name__ == "__main__":
    main()
