"""The export loads wherever its source did, or says what it leaves out."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from tokenizers import processors
from transformers import AutoModelForImageTextToText, AutoTokenizer, LlamaTokenizer

from mptj_trainer.data import load_tokenizer
from mptj_trainer.model.definition import Origin
from mptj_trainer.output.drop_in import descriptions, side_files, tokenizer_files
from mptj_trainer.output.drop_in.model_card import model_card
from mptj_trainer.stores.model_sources import ModelSource
from tests.trainer import plants, reference
from tests.trainer.harness import attempt, crash_and_resume, from_folder, train
from tests.trainer.output import exporting

SMALL_FILES = plants.set_attribute("mptj_trainer.output.export:MAX_FILE_BYTES", 50_000)
INDEX = "model.safetensors.index.json"
SIDE_FILES = {"preprocessor_config.json": "{}", "LICENSE": "Free."}
OTHER_FILES = dict.fromkeys(
    ["pytorch_model.bin", "chats.json", "notes.txt", "TODO.md", "run.py"], ""
)
SOURCES_CARD = "---\nlicense: mit\nbase_model: team/grandparent\n---\n# Private notes"


def fields_in(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


@pytest.fixture(scope="module")
def with_vision(new_spec, tmp_path_factory):
    folder = reference.save_with_vision(tmp_path_factory.mktemp("source"))
    for name, text in (SIDE_FILES | OTHER_FILES | {"README.md": SOURCES_CARD}).items():
        (folder / name).write_text(text)
    spec = new_spec(model=from_folder(folder), training={"steps": 3})
    return spec, crash_and_resume(spec, SMALL_FILES, ranks=1, then=2)


def test_the_architecture_keys_and_untrained_weights_are_the_sources(with_vision):
    spec, run = with_vision
    source, folder = spec.model.uri, Path(spec.output.uri, "model")
    before, after = reference.tensors_in(source), reference.tensors_in(folder)
    assert after.keys() == before.keys() == fields_in(folder, INDEX)["weight_map"].keys()
    same = {key for key in before if torch.equal(before[key], after[key])}
    assert same == {key for key in before if ".visual." in key} != set()
    assert fields_in(folder)["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    _, found = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    assert "keeps tensors that were not trained: model.visual" in run.heard("note")[0]


def test_the_last_checkpoint_gives_the_same_files(with_vision, tmp_path, monkeypatch):
    monkeypatch.setattr("mptj_trainer.output.export.MAX_FILE_BYTES", 50_000)
    uri = with_vision[0].output.uri
    assert "keeps tensors that were not trained" in exporting.export(uri, tmp_path)
    assert exporting.files_in(tmp_path) == exporting.files_in(f"{uri}/model")


def test_side_files_come_along_and_the_rest_is_named(with_vision):
    spec, run = with_vision
    folder = Path(spec.output.uri, "model")
    assert {name: (folder / name).read_text() for name in SIDE_FILES} == SIDE_FILES
    assert not any((folder / name).exists() for name in OTHER_FILES)
    assert run.heard("warning") == [
        f"The export leaves out other files of the source: {', '.join(sorted(OTHER_FILES))}."
    ]


def test_the_card_is_the_runs_own_under_the_sources_licence(with_vision):
    card = ModelCard.load(Path(with_vision[0].output.uri, "model/README.md"))
    assert card.data.to_dict() == {"library_name": "transformers", "license": "mit"}
    assert "Private" not in card.text
    from_the_hub = model_card(ModelSource("hf://team/base", "a" * 40), SOURCES_CARD.encode())
    assert ModelCard(from_the_hub.decode()).data.base_model == "team/base"
    assert b"license" not in model_card(ModelSource("base"), b"---\nlicense: [\n---\n")


def test_only_code_that_a_config_leads_to_comes_along():
    files = {
        "config.json": b'{"auto_map": {"AutoModel": "team/base--modeling.Net"}}',
        "modeling.py": b"from .layers import Block\nfrom . import kernels, norms\n",
        "tokenizer_config.json": b'{"auto_map": {"AutoTokenizer": ["words.Words", null]}}',
        **dict.fromkeys(["layers.py", "kernels.py", "norms.py", "words.py", "deploy.py"], b""),
        **dict.fromkeys(["own.tiktoken", "tokens_of_users.json", "run_config.json"], b""),
    }
    of_the_model = {"config.json", "modeling.py", "layers.py", "kernels.py", "norms.py"}
    assert side_files.of_a_model(files).keys() == of_the_model
    of_the_tokenizer = {"tokenizer_config.json", "words.py", "own.tiktoken"}
    assert side_files.of_a_tokenizer(files, ["own.tiktoken"]).keys() == of_the_tokenizer


def test_an_export_waits_for_the_sources_weights_and_fails_with_the_cure(with_vision, tmp_path):
    spec, skipped = with_vision[0], shutil.ignore_patterns("model", "done.json")
    output = shutil.copytree(spec.output.uri, tmp_path / "run", ignore=skipped)
    again = spec.but(output=spec.output.but(uri=str(output)))
    weights, away = Path(spec.model.uri, "model.safetensors"), tmp_path / "away"

    def put_back(event=None):
        if away.exists() and (event is None or event.storage):
            away.rename(weights)

    weights.rename(away)
    try:
        failed = attempt(again.but(recovery=again.recovery.but(storage_timeout_seconds=1)))
        assert (failed.decision.verdict, failed.ending.reason) == ("fail", "StorageUnavailable")
        assert "put those files back" in failed.ending.message
        train(again, SMALL_FILES, hear=put_back)
    finally:
        put_back()
    assert exporting.files_in(output / "model") == exporting.files_in(f"{spec.output.uri}/model")


def test_what_the_manifest_replaces_is_not_inherited(new_spec, tmp_path):
    folder = reference.save_model(tmp_path / "model")
    reference.change_tensors(folder, {"draft.weight": torch.ones(2)})
    (folder / "tokenizer.model").write_text("Of the model's own tokenizer.")
    spec = new_spec(model=from_folder(folder, tokenizer="bytes"), training={"steps": 1})
    run = train(spec.but(model=spec.model.but(config={"num_hidden_layers": 1})))
    exported = Path(spec.output.uri, "model")
    kept = {key for key in reference.tensors_in(folder) if ".layers.1." not in key}
    assert reference.tensors_in(exported).keys() == kept
    assert "leaves out tensors that the model does not use: model.layers.1." in str(run.events)
    assert not (exported / "tokenizer.model").exists()


def test_a_config_has_the_names_that_transformers_4_reads(new_spec, tmp_path):
    origin = Origin(new_spec(model={"config": {"rope_theta": 5e5}}), tmp_path)
    assert descriptions.own_config(origin.empty_model(origin.tokenizer()))["rope_theta"] == 5e5
    folder = reference.save_model(tmp_path / "m", "qwen3_moe", **reference.EXPERTS["qwen3_moe"])
    model, saved = reference.load_model(folder), fields_in(folder)
    fields = descriptions.changed_config(saved, model.config, model.config)
    descriptions.write_config(folder, model, fields, torch.bfloat16)
    added = {"num_experts": 4, "rope_theta": 1e4, "rope_scaling": None, "torch_dtype": "bfloat16"}
    assert fields_in(folder) == saved | added | {"dtype": "bfloat16"}


def test_a_whole_rotary_factor_is_the_float_that_transformers_4_asks_for(new_spec, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4}
    origin = Origin(new_spec(model={"config": {"rope_scaling": yarn}}), tmp_path)
    scaling = descriptions.own_config(origin.empty_model(origin.tokenizer()))["rope_scaling"]
    assert [type(scaling[name]) for name in yarn] == [str, float, int]


def framed_bytes():
    tokenizer = load_tokenizer(None, trust_remote_code=False, chat_template="{{ messages }}")
    tokenizer.add_special_tokens({"bos_token": "<|turn|>", "extra_special_tokens": ["<|x|>"]})
    frame = processors.TemplateProcessing("<|turn|> $A", special_tokens=[("<|turn|>", 258)])
    tokenizer.backend_tokenizer.post_processor = frame
    return tokenizer


def of_its_own_class():
    vocabulary = {piece: id_ for id_, piece in enumerate(["<unk>", "<s>", "</s>", *"▁ab"])}
    return LlamaTokenizer(vocab=vocabulary, merges=[], add_bos_token=True)


@pytest.mark.parametrize("make", [framed_bytes, of_its_own_class])
def test_a_tokenizer_is_saved_as_both_versions_read_it(tmp_path, make):
    tokenizer = make()
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "old", "other": 1}')
    tokenizer.chat_template = "new"
    tokenizer_files.write(tmp_path, tokenizer)
    fields = fields_in(tmp_path, "tokenizer_config.json")
    assert (fields["tokenizer_class"], fields["other"]) == ("PreTrainedTokenizerFast", 1)
    assert (fields["add_bos_token"], fields["add_eos_token"]) == (True, False)
    assert (fields["chat_template"], "extra_special_tokens" in fields) == ("new", False)
    loaded, text = AutoTokenizer.from_pretrained(tmp_path), " a b<|x|></s>a"
    assert loaded(text).data == tokenizer(text).data
    assert loaded.all_special_ids == tokenizer.all_special_ids
    assert loaded.padding_side == tokenizer.padding_side
