"""`mptj plan` shows the layout that a round would choose, and only cures that fit."""

import re
from itertools import dropwhile, takewhile

import pytest
from transformers import AutoConfig

from mptj_api.sizing import search
from mptj_api.sizing.cost import step_traffic
from mptj_api.sizing.hardware import CATALOGUE, GIB
from mptj_api.sizing.memory import Deployment
from mptj_api.spec import JobSpec
from mptj_cli import plan
from mptj_trainer.self_check import splitting
from tests.cli.command import write_job
from tests.cli.test_commands import LLAMA_8B
from tests.trainer.harness import merged

POOL = "h100-pcie"
"""A pool of 80 GiB cards. `h100` names a whole family."""
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}
SMALL = {"num_hidden_layers": 2, "hidden_size": 1024, "num_attention_heads": 8}


def changed(length=4096, rows=256, micro=None, preset="8b", **more):
    training = {"globalBatchSize": rows} | ({"microBatchSize": micro} if micro else {})
    changes = {
        "model": {"preset": preset},
        "data": {"sequenceLength": length},
        "training": training,
    }
    return merged(merged(LLAMA_8B, changes), {"pools": [POOL]} | more)


def from_config(folder, model_type, **settings):
    AutoConfig.for_model(model_type, **settings).save_pretrained(folder / "model")
    return {"preset": None, "uri": str(folder / "model"), "tokenizer": "bytes"}


class Shown:
    def __init__(self, result):
        assert result.returncode in (0, 1), result.stderr
        self.fits, self.lines = result.returncode == 0, result.stdout.splitlines()
        self.text = " ".join(result.stdout.split())

    def table(self, heading):
        """Return a table's cells by the rows' labels."""
        lines = dropwhile(lambda line: not re.match(rf"pool +{heading}", line), self.lines)
        rows = (re.match(r"(on \d+|\S+) (.*)", line) for line in takewhile(str.strip, lines))
        return {row[1]: row[2].split() for row in rows}

    @property
    def memory(self):
        return self.table("GPU")

    @property
    def layouts(self):
        return self.table("data")


@pytest.fixture
def show(mptj_here, tmp_path):
    def run(fields, *changes):
        options = (part for change in changes for part in ("--set", change))
        return Shown(
            mptj_here("plan", write_job(tmp_path / "job.yaml", fields), "--check", *options)
        )

    return run


def on_h100s(fields):
    spec = JobSpec.model_validate(fields)
    memory = CATALOGUE[POOL].memory_bytes
    return Deployment(spec, plan.model_shape(spec), "bf16", spec.workers, memory, packed=True)


def test_an_ordinary_job_has_one_figure_of_traffic_and_one_worker_has_none(show):
    job = on_h100s(changed())
    sent = step_traffic(job, job.choose()).of_worker / GIB
    assert show(changed()).layouts[POOL] == ["16", "1", "1", "no", "0", f"{sent:.1f}"]
    assert show(changed(workers=1)).layouts[POOL] == ["8", "1", "1", "no", "0"]


def test_a_long_row_shows_its_layout_its_traffic_and_its_inputs_on_the_host(show):
    fields = changed(length=2**22, rows=1)
    job, shown = on_h100s(fields), show(fields)
    chosen = search.fastest(job)
    sent = [f"{step_traffic(*each).of_worker / GIB:,.1f}" for each in (chosen, (job, job.choose()))]
    blocks = chosen.choice.offloaded_blocks
    assert shown.layouts[POOL] == ["1", "16", "1", "yes", str(blocks), *sent]
    inputs = 8 * blocks * 2**22 // 16 * 4096 * 2 / GIB
    assert inputs > 100
    assert f"worker: {78.9 + inputs:.1f} GiB, including {inputs:.1f} GiB of blocks'" in shown.text
    assert f"With them, request {214 + inputs:.0f}Gi" in shown.text
    assert not show(fields, "resources.limits.memory=100Gi").fits


def test_one_pool_whose_host_is_large_enough_is_enough(show):
    fields = changed(length=2**22, rows=1, pools=[POOL, "b200"])
    shown = show(fields, "resources.limits.memory=100Gi")
    assert re.search(r"worker in h100-pcie: .*? is 100.0 GiB. Raise that", shown.text)
    assert (shown.fits, "worker in b200: 78.9 GiB, of 100.0 GiB" in shown.text) == (True, True)


def test_the_plan_on_min_workers_is_shown_only_where_it_differs(show):
    shown = show(changed(length=2**20, rows=1, workers=4, minWorkers=1))
    assert shown.layouts[POOL][:4] == ["1", "32", "1", "no"]
    assert shown.layouts["on 1"] == ["1", "8", "1", "yes", "0"]
    assert list(show(changed(micro=1, workers=4, minWorkers=2)).layouts) == ["pool", POOL]


def test_a_size_between_min_workers_and_workers_must_fit_too(show):
    fields = changed(length=2**21, rows=1, preset="1b", gpusPerWorker=1, workers=38, minWorkers=32)
    shown = show(fields | {"pools": ["a100-40gb"], "workers": 40})
    assert "It does not fit on 37 workers. Raise minWorkers to 38." in shown.text
    assert not shown.fits


@pytest.mark.parametrize(
    ("rows", "sharding", "said"),
    [
        (8, {}, None),
        (3, {"contextParallel": 4}, "4 of 16 GPUs get no row"),
        (6, {"contextParallel": 4}, "6 rows don't divide among 4 groups of 4 GPUs, so 25% of"),
        (24, {"contextParallel": 1}, "24 rows don't divide among 16 GPUs, so 25% of"),
    ],
)
def test_padding_follows_the_layout(show, rows, sharding, said):
    text = show(changed(length=32_768, rows=rows, sharding=sharding)).text
    assert said in text if said else "padding" not in text


def test_the_widest_tables_fit_80_columns(show):
    fields = changed(length=2**20, rows=512, workers=1024, minWorkers=128, pools=[])
    shown = show(fields | {"precision": {"fallback": "fp32"}})
    assert re.search(r"selective:\d\d", shown.text)
    assert max(map(len, shown.lines)) <= 80
    assert "…" not in shown.text
    assert len(shown.memory["a100-80gb"]) == 10


_SETTINGS = {
    r"use (\d+) workers": ["workers={}"],
    r"set workers and minWorkers to (\d+)": ["workers={}", "minWorkers={}"],
    r"(?:lower|shorten|set) (\S+) to (\w+)": ["{}={}"],
    r"leave out (\S+)": ["{}=null"],
    r"set (sharding.cpuOffload)": ["{}=true"],
}


def settings_for(cure):
    for change in re.split(r" and (?!minWorkers)", cure):
        (found,) = filter(None, (re.fullmatch(pattern, change) for pattern in _SETTINGS))
        yield from (setting.format(*found.groups()) for setting in _SETTINGS[found.re.pattern])


ONE_CARD = {"workers": 1, "gpusPerWorker": 1}
KEPT_WHOLE = {"cpuOffload": True, "strategy": "gradOp"}


@pytest.mark.parametrize(
    ("fields", "cures"),
    [
        (changed(16, preset="70b", **ONE_CARD, sharding=KEPT_WHOLE), ["strategy to full"]),
        (changed(9 * 2**20, rows=1), ["use 3 workers", "cpuOffload", "shorten"]),
        (changed(9 * 2**20, rows=1, minWorkers=1), ["minWorkers to 3", "shorten"]),
        (changed(2**20, rows=1, sharding={"contextParallel": 1}), ["leave out", "shorten"]),
        (changed(2**21, micro=16), ["workers", "microBatchSize to 4", "shorten"]),
        (
            changed(2**19, sharding={"activationCheckpointing": "none"}),
            ["to auto", "shorten"],
        ),
        (
            changed(9 * 2**20, preset="70b", sharding=KEPT_WHOLE),
            ["strategy to full and use"],
        ),
    ],
    ids=["short-rows", "long-rows", "elastic", "width", "micro-batch", "recomputation", "two"],
)
def test_every_cure_makes_the_job_fit_and_goes_no_further_than_needed(show, fields, cures):
    shown = show(fields)
    offered = re.search(r"To fit, (.*?)\. Host", shown.text)[1].split(", or ")
    assert (shown.fits, len(offered)) == (False, len(cures)), offered
    for cure, words in zip(offered, cures, strict=True):
        assert words in cure
        assert show(fields, *settings_for(cure)).fits, cure
        if most := re.fullmatch(r"(?:lower|shorten) (\S+) to (\d+)", cure):
            assert not show(fields, f"{most[1]}={int(most[2]) + 1}").fits, cure


def test_a_shorter_row_must_fit_the_host_too(show):
    fields = changed(9 * 2**20, rows=1, resources={"limits": {"memory": "200Gi"}})
    cure = re.search(r"To fit, (shorten .*?)\. Host", show(fields).text)[1]
    assert show(fields, *settings_for(cure)).fits


def test_a_job_that_nothing_helps_is_offered_nothing(show):
    fields = changed(16, preset="70b", **ONE_CARD, sharding={"cpuOffload": True})
    text = show(fields, "model.config.vocab_size=4000000").text
    assert "No number of workers and no setting is enough" in text


def test_a_mixtures_plan_follows_its_experts_for_each_token(show, tmp_path):
    def memory(per_token):
        model = from_config(tmp_path, "gpt_oss", **GPT_OSS_20B, num_experts_per_tok=per_token)
        sharding = {"activationCheckpointing": "none", "contextParallel": 1, "expertParallel": 1}
        shown = show(changed(micro=1, model=model, sharding=sharding, pools=["b200"]))
        assert shown.text.startswith("20.9 B parameters")
        return float(shown.memory["b200"][5])

    one, four, sixteen = map(memory, (1, 4, 16))
    assert four > 1.5 * one
    assert sixteen - four == pytest.approx(4 * (four - one), rel=0.03)


def test_the_layers_are_examined_only_if_a_plan_rests_on_them(show, tmp_path, monkeypatch):
    examined = []

    def cannot_split(model):
        examined.append(model)
        return splitting.RowLayers(splits=False)

    model = from_config(tmp_path, "llama", **SMALL, max_position_embeddings=2**16)
    few_rows = changed(2**16, rows=2, model=model)
    assert show(few_rows).layouts[POOL][:2] == ["2", "8"]
    monkeypatch.setattr(splitting, "examine", cannot_split)
    assert (show(changed(model=model)).fits, examined) == (True, [])
    shown = show(few_rows)
    assert shown.layouts[POOL][:2] == ["16", "1"]
    assert "14 of 16 GPUs get no row" in shown.text
    refused = show(few_rows, "sharding.contextParallel=8")
    assert (refused.fits, "rows can't be split among ranks" in refused.text) == (False, True)
