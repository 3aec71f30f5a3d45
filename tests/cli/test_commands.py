"""The commands that need no ranks."""

import io
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from rich.console import Console

from mptj_api.errors import BadInputError
from mptj_api.sizing.hardware import CATALOGUE
from mptj_api.sizing.shape import LoraShape
from mptj_api.spec import JobSpec
from mptj_cli import plan
from mptj_cli.run import command as run_command
from scripts.generate import ROOT
from tests.cli.command import mptj, write_job
from tests.trainer.harness import merged, spec_fields

LLAMA_8B = {
    "workers": 2,
    "gpusPerWorker": 8,
    "model": {"preset": "8b"},
    "data": {"train": [{"uri": "s3://corpus/train"}], "sequenceLength": 4096},
    "training": {"steps": 10, "globalBatchSize": 256, "learningRate": 3e-4},
    "output": {"uri": "s3://runs/llama"},
}


def test_every_example_is_valid(mptj_here):
    examples = sorted((ROOT / "examples").glob("*.yaml"))
    result = mptj_here("validate", *examples)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("is valid") == len(examples) > 2
    assert "warning" not in result.stdout


def test_validate_names_the_field_in_every_bad_file(tmp_path):
    changes = [{"wokers": 2}, {"workers": 0}, {"model": {"uri": "hf://a/b"}}]
    files = [write_job(tmp_path / f"{i}.yaml", merged(LLAMA_8B, c)) for i, c in enumerate(changes)]
    result = mptj("validate", *files, tmp_path / "absent.yaml")
    assert result.returncode == 2
    for words in (
        "spec.wokers",
        "spec.workers",
        "exactly one of preset, uri and fromCheckpoint",
        "absent.yaml",
    ):
        assert words in result.stderr


def test_a_terminal_escape_in_a_fields_name_is_printed_as_text(mptj_here, tmp_path):
    result = mptj_here("validate", write_job(tmp_path / "job.yaml", LLAMA_8B | {"\x1b[2J": 1}))
    assert "spec.\\x1b[2J" in result.stderr
    assert "\x1b" not in result.stderr


def test_a_terminal_escape_in_a_files_name_is_printed_as_text(mptj_here, tmp_path):
    surprising = merged(LLAMA_8B, {"training": {"warmupSteps": 11}})
    result = mptj_here("validate", write_job(tmp_path / "\x1b[2J.yaml", surprising))
    assert result.stdout.count("\\x1b[2J.yaml") == 2
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize("command", ["validate", "plan"])
def test_a_surprising_manifest_is_valid_and_gets_a_word_for_each_surprise(
    mptj_here, tmp_path, command
):
    training = {"warmupSteps": 11, "evalEverySteps": 5}
    job = write_job(tmp_path / "job.yaml", merged(LLAMA_8B, {"training": training}))
    result = mptj_here(command, job)
    assert result.returncode == 0
    assert re.findall(r"arning:\s+training\.(\w+)", result.stdout) == list(training)


@pytest.mark.parametrize("command", ["validate", "plan"])
@pytest.mark.parametrize("mistake", ["training.learningRate=3e4", "output.keepBest=true"])
def test_a_mistake_that_the_schema_allows_is_refused(mptj_here, tmp_path, command, mistake):
    result = mptj_here(command, write_job(tmp_path / "job.yaml", LLAMA_8B), "--set", mistake)
    assert (result.returncode, mistake.partition("=")[0] in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("change", "cure"),
    [
        ("model.uri=meta-llama/Llama-3.1-8B", "write hf://meta-llama/Llama-3.1-8B."),
        ("model.uri=Qwen/Qwen3-8B@main", "write hf://Qwen/Qwen3-8B@main."),
        ("model.tokenizer=gpt2", "write hf://gpt2."),
        ("pools=[H100]", "Write h100."),
        ("pools=[h100, A100_80GB]", "Write a100-80gb."),
        ("pools=[CPU]", "Write cpu."),
        ("model.uri=Qwen/Qwen3-8B/", "write hf://Qwen/Qwen3-8B."),
        ("model.uri=models/first", None),
        ("model.uri=models/not-yet-exported", None),
        ("model.uri=./elsewhere/first", None),
        ("model.uri=/opt/first", None),
        ("model.tokenizer=bytes", None),
        ("pools=[cpu, our-rack]", None),
    ],
)
def test_validate_gives_the_cure_for_a_name_that_leads_nowhere(
    mptj_here, tmp_path, monkeypatch, change, cure
):
    (tmp_path / "models/first").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    job = write_job(tmp_path / "job.yaml", LLAMA_8B | {"model": {"uri": "hf://a/b"}})
    result = mptj_here("validate", job, "--set", change)
    assert (result.returncode, "warning" in result.stdout) == (2 if cure else 0, False)
    assert (cure or "") in result.stderr


def test_validate_takes_names_that_your_image_or_chart_may_give(mptj_here, tmp_path):
    spec = LLAMA_8B | {"model": {"uri": "baked/in"}, "image": "ours:1", "pools": ["Hopper"]}
    (values := tmp_path / "values.yaml").write_text("extraPools: [{name: a, family: Hopper}]")
    result = mptj_here(
        "validate", job := write_job(tmp_path / "job.yaml", spec), "--values", values
    )
    assert (result.returncode, "warning: model.uri is baked/in" in result.stdout) == (0, True)
    assert "pools has Hopper" not in result.stdout
    result = mptj_here("validate", job)
    assert (result.returncode, "warning: pools has Hopper" in result.stdout) == (0, True)
    assert "such as h100," in result.stdout


def test_help_and_the_agent_import_no_torch():
    modules = "mptj_cli.main, mptj_cli.run.command, mptj_cli.plan, mptj_trainer.agent.pod"
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def plan_rows(result):
    """The table's cells by pool and mode."""
    assert result.returncode == 0, result.stderr
    rows, pool = {}, None
    for line in result.stdout.splitlines():
        if found := re.fullmatch(r" *(?:(\S+) +\d+ +|fallback +)?(bf16|fp8|fp32) +(\d.*)", line):
            pool = found[1] or pool
            rows[pool, found[2]] = found[3].split()
    return rows


def test_plan_shows_each_pool_and_fp32_only_if_the_job_names_it(mptj_here, tmp_path):
    job = write_job(tmp_path / "job.yaml", LLAMA_8B)
    rows = plan_rows(mptj_here("plan", job))
    assert {mode for _, mode in rows} == {"bf16"}
    assert {pool for pool, _ in rows} >= {"h100", "a100-40gb", "a100-80gb"}
    shard = 8_030_261_248 * 4 / 16 / 2**30
    assert rows["h100", "bf16"][:3] == [f"{n * shard:.1f}" for n in (1, 1, 2)]
    *_, peak, micro, recompute, fewest = rows["h100", "bf16"]
    assert float(peak) < 72
    assert (int(micro) > 0, recompute, fewest) == (True, "none", "1")
    for field in ("mode", "fallback"):
        rows = plan_rows(mptj_here("plan", job, "--set", f"precision.{field}=fp32"))
        assert rows["a100-40gb", "fp32"][-2] != "none", "FP32 needs recomputation there"


def test_plan_counts_in_billions_and_keeps_none_for_no_recomputation(mptj_here, tmp_path):
    spec = merged(LLAMA_8B, {"model": {"preset": "70b"}, "sharding": {"strategy": "none"}})
    result = mptj_here("plan", write_job(tmp_path / "job.yaml", spec), "--pool", "h100")
    assert result.stdout.startswith("70.6 B parameters")
    assert plan_rows(result)["h100", "bf16"][-3:] == ["-", "-", "-"]
    assert "A dash means that no value fits." in result.stdout


def test_a_count_gets_the_unit_that_keeps_it_short():
    counts = (18_432, 81_912_576, 999_960_000, 235_093_634_560, 1_026_408_232_448)
    shown = ["18.4 K", "81.9 M", "1.0 B", "235.1 B", "1.0 T"]
    assert list(map(plan.short_count, counts)) == shown


def test_plan_shows_what_loras_markers_would_cost():
    spec = JobSpec.model_validate(merged(LLAMA_8B, {"training": {"microBatchSize": 1}}))
    lora = LoraShape(parameters=2**25, inputs=2**20, has_dropout=False, trains_embeddings=False)
    shape, screen = replace(plan.model_shape(spec), lora=lora), io.StringIO()
    plan.show_plan(spec, shape, {"h200": CATALOGUE["h200"]}, Console(file=screen), None)
    peaks = re.findall(r"(?m)^(?:h200|\+ markers) .* (\S+)(?: +\S+){3} *$", screen.getvalue())
    assert float(peaks[1]) > float(peaks[0]) + 1


def test_plan_says_what_cannot_run_and_takes_your_own_gpus(mptj_here, tmp_path):
    spec = merged(
        LLAMA_8B, {"workers": 1, "model": {"preset": "70b"}, "precision": {"mode": "fp8"}}
    )
    job = write_job(tmp_path / "job.yaml", spec)
    said = " ".join(mptj_here("plan", job).stdout.split())
    assert "a100-80gb: no FP8" in said
    assert re.search(r"h100: Weights.*? It needs at least 3 workers", said)

    values = tmp_path / "values.yaml"
    values.write_text(
        "gpus: [{name: big, memoryGib: 288, fp8: true}]\nextraPools: [{name: rack, gpu: big}]"
    )
    assert (
        plan_rows(mptj_here("plan", job, "--values", values, "--pool", "rack"))["rack", "fp8"][-1]
        == "1"
    )
    assert "No pool or GPU is called rack" in mptj_here("plan", job, "--pool", "rack").stderr


def planned(mptj_here, tmp_path, changes, *options):
    """The exit code with `--check`, and what was said."""
    job = write_job(tmp_path / "job.yaml", merged(LLAMA_8B, changes))
    result = mptj_here("plan", job, "--check", *options)
    return result.returncode, " ".join((result.stdout + result.stderr).split())


WHOLE_ROWS = {"sharding": {"contextParallel": 1}}
OFFLOADED_70B = {"workers": 1, "model": {"preset": "70b"}, "sharding": {"cpuOffload": True}}


@pytest.mark.parametrize(
    ("changes", "options", "code", "words"),
    [
        ({}, [], 0, "set resources.requests.memory to 79Gi"),
        (
            OFFLOADED_70B | {"resources": {"requests": {"memory": "256Gi"}}},
            [],
            1,
            "1,873.8 GiB, and resources.requests.memory is 256.0 GiB. Raise that to 1874Gi, "
            "or use at least 9 workers. Snapshots",
        ),
        (
            {"sharding": {"cpuOffload": True}, "resources": {"requests": {"memory": "100Gi"}}},
            [],
            1,
            "or use at least 4 workers, or turn off sharding.cpuOffload.",
        ),
        ({}, ["--disk", "300Gi"], 1, "373.9 GiB for 4 checkpoints"),
        (
            WHOLE_ROWS | {"training": {"globalBatchSize": 10}},
            ["--disk", "1Ti"],
            0,
            "6 of 16 GPUs get no row",
        ),
        (
            WHOLE_ROWS | {"training": {"microBatchSize": 16}, "data": {"sequenceLength": 32768}},
            ["--pool", "a100-40gb"],
            1,
            "lower training.micro",
        ),
        (
            {"model": {"preset": "70b"}, "workers": 4, "minWorkers": 1},
            ["--pool", "h100"],
            1,
            "minWorkers to 3",
        ),
        (
            {"workers": 4, "minWorkers": 1, "resources": {"limits": {"memory": "100Gi"}}},
            [],
            1,
            "or use at least 2 workers",
        ),
        ({"resources": {"limits": {"memory": "1 TB"}}}, [], 2, "resources.limits.memory is '1 TB'"),
        ({}, [], 0, "Snapshots: 134.6 GiB more on each worker. With them, request 214Gi."),
        ({"resources": {"limits": {"memory": "200Gi"}}}, [], 0, "They would be off"),
    ],
    ids=[
        "fits",
        "host",
        "host-with-offload",
        "disk",
        "idle",
        "device",
        "least",
        "host-at-least",
        "bad-size",
        "snapshots",
        "no-snapshots",
    ],
)
def test_plan_checks_what_a_job_needs_and_advises(
    mptj_here, tmp_path, changes, options, code, words
):
    found, said = planned(mptj_here, tmp_path, changes, *options)
    assert (found, "The job does not fit." in said) == (code, code == 1)
    assert words in said


def test_plan_fails_only_when_asked_to_check(mptj_here, tmp_path):
    spec = merged(LLAMA_8B, {"workers": 1, "model": {"preset": "70b"}, "pools": ["h100"]})
    result = mptj_here("plan", write_job(tmp_path / "job.yaml", spec))
    assert (result.returncode, "The job does not fit." in result.stdout) == (0, True)


def test_plan_reads_only_the_config_of_a_hub_model(tmp_path):
    model = {"preset": None, "uri": "hf://distilbert/distilgpt2"}
    spec = merged(LLAMA_8B, {"model": model, "data": {"sequenceLength": 512}})
    spec["resources"] = {"limits": {"ephemeral-storage": "100Mi"}}
    result = mptj("plan", write_job(tmp_path / "job.yaml", spec), env={"HF_HOME": str(tmp_path)})
    said = " ".join(result.stdout.split())
    assert "0.2 GiB for the model from the Hub, and resources.limits.ephemeral-storage" in said
    assert "The job does not fit." in said
    assert "81.9 M parameters" in result.stdout
    assert list(tmp_path.rglob("config.json"))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_plan_asks_the_hub_for_the_revision_that_the_uri_names(mptj_here, tmp_path, monkeypatch):
    model = {"preset": None, "uri": "hf://distilbert/distilgpt2@no-such-branch"}
    spec = merged(LLAMA_8B, {"model": model, "data": {"sequenceLength": 512}})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    result = mptj_here("plan", write_job(tmp_path / "job.yaml", spec))
    assert (result.returncode, model["uri"] in result.stderr) == (2, True), result.stderr


def test_prepare_fills_the_cache_and_shows_what_is_trained(mptj_here, tmp_path, monkeypatch):
    good = '{"instruction": "Add 2 and 2.", "output": "Four."}\n'
    (tmp_path / "rows.jsonl").write_text(3 * good + "{}\n")
    data = {"train": [{"uri": "rows.jsonl"}], "sequenceLength": 128}
    job = write_job(tmp_path / "job.yaml", spec_fields("out", "cache", data=data))
    monkeypatch.chdir(tmp_path)
    result = mptj_here("prepare", job)
    assert result.returncode == 0, result.stderr
    assert "Four." in result.stdout
    assert "dropped" in result.stdout.lower()
    assert list((tmp_path / "cache").rglob("*.rows"))

    (tmp_path / "rows.jsonl").write_text(good + 3 * "{}\n")
    refused = mptj_here("prepare", job)
    assert (refused.returncode, "loses 75% of its records" in refused.stderr) == (2, True)
    assert all(text in refused.stdout for text in ("Records", "rows.jsonl:2, 3, 4", "[[Four."))


@pytest.mark.parametrize(
    ("pools", "device", "gpus", "chosen"),
    [
        ([], None, 4, ("cuda", 4)),
        ([], None, 0, "cpu"),
        (["cpu"], None, 4, "cpu"),
        (["h100", "cpu"], None, 0, "cpu"),
        (["h100"], "cpu", 0, "cpu"),
        (["h100"], None, 0, None),
        ([], "cuda", 0, None),
    ],
)
def test_a_job_that_asks_for_gpus_never_gets_the_cpu_unasked(
    monkeypatch, pools, device, gpus, chosen
):
    monkeypatch.setattr(run_command, "_count_gpus", lambda: gpus)
    spec = JobSpec.model_validate(LLAMA_8B | {"pools": pools})
    if chosen is None:
        with pytest.raises(BadInputError, match="--device cpu"):
            run_command.choose_devices(spec, device, None)
    elif chosen == "cpu":
        assert run_command.choose_devices(spec, device, 3) == ("cpu", 3)
    else:
        assert run_command.choose_devices(spec, device, None) == chosen


def test_a_local_run_takes_only_as_many_ranks_as_a_set_width_divides(monkeypatch):
    spec = JobSpec.model_validate(LLAMA_8B | {"sharding": {"contextParallel": 4}})
    monkeypatch.setattr(run_command, "_count_gpus", lambda: 7)
    assert run_command.choose_devices(spec, None, None) == ("cuda", 4)
    with pytest.raises(BadInputError, match=r"4, which does not divide the 6 ranks.*multiple of 4"):
        run_command.choose_devices(spec, None, 6)
    monkeypatch.setattr(run_command, "_count_gpus", lambda: 3)
    with pytest.raises(BadInputError, match=r"3 ranks here.*--set sharding.contextParallel=null"):
        run_command.choose_devices(spec, None, None)


def test_plan_knows_the_charts_default_pools():
    values = plan.read_values(ROOT / "charts/mptj/values.yaml")
    assert [pool for pool in values.pools if pool.gpu] == plan.SHIPPED_POOLS


def test_commands_that_need_our_trainer_say_that_they_do_not_apply_to_a_script(mptj_here, tmp_path):
    job = ROOT / "examples/dpo-trl.yaml"
    (tmp_path / "checkpoint-20").mkdir()
    for command in (("plan", job), ("prepare", job), ("export", tmp_path, "--to", tmp_path / "to")):
        result = mptj_here(*command)
        assert result.returncode == 2
        assert f"`mptj {command[0]}` does not apply to a job with a script" in result.stderr


def test_what_only_our_trainer_obeys_is_refused_beside_a_script(mptj_here):
    changes = ("--set", "output.keepBest=true", "--set", "sharding.strategy=none")
    result = mptj_here("validate", ROOT / "examples/dpo-trl.yaml", *changes)
    assert result.returncode == 2
    for field in ("output.keepBest", "sharding.strategy"):
        assert f"only mptj's own trainer obeys {field}, so remove it" in result.stderr


@pytest.mark.parametrize("target", ["x.gguf", "x.GGUF", "pvc://models/x.gguf"])
def test_an_export_to_gguf_gets_the_recipe_and_writes_nothing(
    mptj_here, tmp_path, monkeypatch, target
):
    monkeypatch.chdir(tmp_path)
    run = ROOT / "tests/trainer/released/v3/finished"
    result = mptj_here("export", run, "--to", target, "--claim", "models=.")
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "`--to x-hf`" in result.stderr
    assert f"convert_hf_to_gguf.py x-hf --outfile {target[-6:]}" in result.stderr
