"""Mixtures of experts: their load-balancing loss, and loading them shard by shard."""

import re
from importlib import import_module
from pydoc_data.topics import topics

import pytest
import torch

from mptj_trainer.model import balance
from mptj_trainer.model.decoder import Decoder, Pass
from mptj_trainer.objectives.next_token import NextToken
from mptj_trainer.stores.folders import Folder
from tests.trainer import plants, reference
from tests.trainer.harness import column, crash_and_resume, from_folder, play_round, train

each_shape = pytest.mark.parametrize("model_type", reference.EXPERTS)


def save_mixture(folder, model_type, **settings):
    return reference.save_model(folder, model_type, **reference.EXPERTS[model_type] | settings)


def balanced(model):
    """Returns the routers, and a call that gives the mean loss of rows, with their balancing."""
    decoder, blocks = Decoder(model), list(model.model.layers)
    with balance.finding_routers(blocks) as routers:
        model(torch.arange(8)[None])
    decoder.train().balancer = balance.Balancer(model.config, routers, decoder.split)

    def loss(inputs, targets):
        factor = 1 / int((targets >= 0).sum())
        return NextToken(2**20, None).loss(decoder, Pass(inputs, targets, None), factor).scaled

    return routers, loss


@each_shape
def test_one_curve_on_one_two_and_three_ranks(new_spec, tmp_path, model_type):
    folder = save_mixture(tmp_path / "model", model_type)
    model = from_folder(folder)
    alone = new_spec(model=model, training={"steps": 4, "schedule": "constant"})
    alone = alone.but(model=alone.model.but(config={"router_aux_loss_coef": 0.5}))
    train(alone)
    spread = new_spec(sharding={"activationCheckpointing": "full"})
    spread = spread.but(model=alone.model, training=alone.training.but(micro_batch_size=2))
    crash_and_resume(spread, ranks=2, then=3)
    for key in ("loss", "grad_norm"):
        assert column(spread, key) == pytest.approx(column(alone, key), rel=1e-4)

    losses, norms = reference.plain_loop(alone.but(training=alone.training.but(steps=1)), tmp_path)
    assert column(alone, "loss")[0] == pytest.approx(losses[0], abs=1e-5)
    assert column(alone, "grad_norm")[0] != pytest.approx(norms[0], rel=1e-3), "it is balanced"


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_a_rows_gradient_is_that_of_transformers_own_balancing_loss(tmp_path, model_type):
    folder = save_mixture(tmp_path, model_type, router_aux_loss_coef=0.5)
    ours, theirs = reference.load_model(folder), reference.load_model(folder)
    row = torch.randint(256, (1, 21))
    inputs, targets = row[:, :-1], row[:, 1:]
    output = theirs(inputs, output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(output.logits[0], targets[0])
    by_layer = [(logits,) for logits in output.router_logits]
    their_loss = import_module(theirs.__module__).load_balancing_loss_func
    (loss + 0.5 * sum(their_loss(each, 4, 2) for each in by_layer) / len(by_layer)).backward()

    padding = torch.zeros(1, 5, dtype=torch.long)
    padded = torch.cat([inputs, padding], 1), torch.cat([targets, padding - 100], 1)
    balanced(ours)[1](*padded).backward()
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad)


@each_shape
def test_experts_stay_balanced_where_they_would_not_without_the_loss(tmp_path, model_type):
    text = torch.tensor(list(topics["assignment"].encode()[:2048])).view(-1, 32)

    def least_share(coefficient):
        """Of any expert's tokens, where 1 is even."""
        settings = {"initializer_range": 0.02, "router_aux_loss_coef": coefficient}
        model = reference.load_model(save_mixture(tmp_path, model_type, **settings))
        routers, loss = balanced(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        # At a constant rate, so small a router swings from expert to expert and never settles.
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=64)
        for rows in text.repeat(8, 1).split(8):
            loss(rows[:, :-1], rows[:, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
            decay.step()
        counts = []
        for router in routers:
            router.module.register_forward_hook(
                lambda _m, _i, out: counts.append(out[2].flatten().bincount(minlength=4))
            )
        model.eval()(text)
        return min(float(each.min() / each.float().mean()) for each in counts)

    assert least_share(0.0) < 0.3 < 0.7 < least_share(0.1)


@plants.plant
def record_reads(folder):
    def wrapper(original, file, key, *rows):
        plants.record(folder, key)
        return original(file, key, *rows)

    plants.around("mptj_trainer.stores.tensor_files:TensorFile.read", wrapper)


def test_from_a_bucket_each_rank_reads_only_its_own_experts(new_spec, s3, tmp_path):
    folder = save_mixture(tmp_path / "model", "mixtral", shard_size="40KB")
    for path in folder.iterdir():
        Folder.at("s3://runs/mixture").write(path.name, path.read_bytes())
    training = {"steps": 1, "learningRate": 1e-30}
    spec = new_spec(model=from_folder("s3://runs/mixture"), training=training)
    play_round(spec, s3, record_reads(tmp_path), ranks=3)
    for rank, own in enumerate(["01", "23", ""]):
        read = re.findall(r"experts\.(\d)", " ".join(plants.recorded(tmp_path, rank)))
        assert sorted(read) == sorted(own * 2 * len(("w1", "w2", "w3")))
    exported = reference.tensors_in(f"{spec.output.uri}/model")
    torch.testing.assert_close(exported, reference.tensors_in(folder))
