"""The experts' balance is one number in every layout: that of the plain model."""

import pytest
import torch

from tests.trainer import plants, probes, reference
from tests.trainer.harness import column, history, train
from tests.trainer.layouts.models import job, save, take_through

UNCHANGING = {"learningRate": 1e-30}


def plain_loads(spec, scratch, steps):
    """For each step, each router's busiest load, from each chat alone and without padding."""
    model, corpus = reference.load_model(spec.model.uri), reference.corpus_of(spec, scratch)
    counts = {}

    def count(name):
        def hook(_module, _inputs, output):
            # The last token is only a target.
            counts[name] = counts.get(name, 0) + output[2][:-1].flatten().bincount(minlength=7)

        return hook

    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(count(name))
    for step in steps:
        counts.clear()
        with torch.no_grad():
            reference.own_loss(model, reference.batch_of(spec, corpus, step))
        yield {name: float(each.max() / each.double().mean()) for name, each in counts.items()}


def assert_plain(spec, scratch):
    wanted = list(plain_loads(spec, scratch, column(spec, "step")))
    assert column(spec, "expert_load") == pytest.approx([max(each.values()) for each in wanted])
    assert column(spec, "expert_load_layer") == [max(each, key=each.get) for each in wanted]
    return wanted


def test_every_layout_counts_the_whole_step_once_even_with_no_balancing_loss(new_spec, tmp_path):
    layouts = [(1, 1, 1), (3, 1, 1), (2, 2, 2), (4, 2, 4)]
    changes = {
        "training": UNCHANGING | {"microBatchSize": 2},
        "sharding": {"activationCheckpointing": "full"},
    }
    spec = job(new_spec, tmp_path, "experts", len(layouts), **changes)
    take_through(spec, layouts)
    assert_plain(spec, tmp_path)


def test_compiled_blocks_count_apart_and_logged_steps_compile_nothing(new_spec, tmp_path):
    training = UNCHANGING | {"compile": True, "logEverySteps": 3, "microBatchSize": 3}
    sharding = {"activationCheckpointing": "selective"}
    spec = job(new_spec, tmp_path, "experts", 6, training=training, sharding=sharding)
    save(tmp_path, "experts", router_aux_loss_coef=0.01)
    run = train(spec, probes.record_graphs(tmp_path))
    wanted = assert_plain(spec, tmp_path)
    assert run.job.report.progress.layers.expert_loads == pytest.approx(wanted[-1])
    assert plants.recorded(tmp_path) == [2] * 6, "one graph for both blocks, and one for the loss"


def test_a_dense_model_has_no_such_figure(new_spec):
    train(spec := new_spec(training={"steps": 1}))
    assert "expert_load" not in history(spec)[0]
