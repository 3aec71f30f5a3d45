"""Two real rounds on one architecture, in this process, and transformers' losses beside them."""

import json
import os
import tempfile
import traceback
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from peft import AutoPeftModelForCausalLM
from torch.distributed import TCPStore
from transformers import AutoModelForCausalLM

from mptj_api.errors import BadInputError
from mptj_api.protocol.down import Assignment, Roster
from mptj_api.spec import JobSpec, RecoverySpec
from mptj_cli.run.local_job import LOOPBACK
from mptj_trainer.data import IGNORED
from mptj_trainer.model.attention import own_attention
from mptj_trainer.model.shape import caps_scores
from mptj_trainer.output import run
from mptj_trainer.output.stored import read_record
from mptj_trainer.ranks.channel import Channel
from mptj_trainer.ranks.world import World
from mptj_trainer.stores.folders import Folder
from mptj_trainer.stores.run_folder import RUN_FILE
from mptj_trainer.training.round import Round
from tests.architectures.models import is_from_the_host, save_tiny
from tests.trainer import reference
from tests.trainer.harness import history

MATCHES, REFUSED, FAILED = "match", "refused", "FAILED"
TOLERANCE = 2e-4
TRAINING = {
    "steps": 1,
    "globalBatchSize": 2,
    "learningRate": 3e-3,
    "warmupSteps": 0,
    "schedule": "constant",
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
CHATS = [
    ("Who?", "A lighthouse."),
    ("Where?", "North."),
    ("Job?", "I warn ships."),
    ("Hue?", "Red."),
]


class Mismatch(Exception):
    pass


def judge(model_type):
    """Return an architecture's outcome, and a few words on it."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        return _judge(model_type, Path(folder))


def _judge(model_type, folder):
    try:
        source = _load(folder / "model") if save_tiny(model_type, folder / "model") else None
    except Exception as error:
        return FAILED, f"No tiny model: {_in_short(error)}"
    try:
        _hold_text(folder, source)
        return MATCHES, _hold_chats_with_lora(folder, source)
    except BadInputError as error:
        if is_from_the_host(error):
            return FAILED, f"A fault of the host: {_in_short(error)}"
        if source and _is_false(str(error), source):
            return FAILED, f"A false cause: {error}"
        return REFUSED, _in_short(error)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return FAILED, f"{_in_short(error)} ({Path(place.filename).name}:{place.lineno})"


def _is_false(refusal, source):
    """Whether a refusal's cause is untrue of a model that transformers runs on text."""
    if "transformers can build" in refusal or "on text alone" in refusal:
        return True
    return "causal language model." in refusal and _is_causal(source)


def _hold_text(folder, source):
    trained = _Trained(folder, source, "text", [{"text": " ".join(map(" ".join, CHATS))}], model={})
    trained.hold_first_loss()
    trained.hold_last_loss("model")


def _hold_chats_with_lora(folder, source):
    chats = [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]}
        for asked, said in CHATS
    ]
    trained = _Trained(folder, source, "chats", chats, model={"lora": {"rank": 2}})
    trained.hold_first_loss()
    trained.hold_last_loss("model")
    trained.hold_last_loss("adapter", AutoPeftModelForCausalLM)
    return "" if trained.spec.data.packing else "a row for each chat"


class _Trained:
    """A run of one step on some records, which is then evaluated on records like them."""

    def __init__(self, folder, source, name, records, model):
        files = {part: folder / f"{name}-{part}.jsonl" for part in ("train", "eval")}
        lines = "".join(json.dumps(record) + "\n" for record in records)
        files["train"].write_text(lines)
        files["eval"].write_text(lines.replace("North", "NORTH").replace("?", "??"))
        rows = {"sequenceLength": 48, "chatTemplate": TEMPLATE}
        spec = JobSpec.model_validate(
            {
                "model": {"uri": str(folder / "model")} | model,
                "data": rows | {part: [{"uri": str(path)}] for part, path in files.items()},
                "training": TRAINING,
                "precision": {"mode": "fp32"},
                "recovery": {"snapshots": False},
                "output": {"uri": str(folder / name)},
            }
        )
        assignment = Assignment.of(spec, name=name, namespace="default", uid=name, device="cpu")
        roster = Roster(round=1, size=1, rank=0, lead_address=LOOPBACK, lead_port=1)
        Round(assignment, roster, _world(), folder, None).play()
        pinned = read_record(run.Run, Folder.at(spec.output.uri), RUN_FILE)
        self.source = source
        self.name, self.spec = name, run.with_inherited(spec, pinned)
        self.corpus, self.line = reference.corpus_of(self.spec, folder), history(spec)[-1]

    def hold_first_loss(self):
        batch = reference.batch_of(self.spec, self.corpus, 1)
        self._hold("loss", _loss_alone(self.source, batch), "source")

    def hold_last_loss(self, part, kind=AutoModelForCausalLM):
        batch = self.corpus.eval.batch(range(len(self.corpus.eval)))
        theirs = _loss_alone(_load(f"{self.spec.output.uri}/{part}", kind), batch)
        self._hold("eval_loss", theirs, part)
        if abs(theirs - _loss_alone(self.source, batch)) < 2 * TOLERANCE:
            raise Mismatch(f"On {self.name}, the step left the {part} as it was.")

    def _hold(self, key, theirs, part):
        if not abs((ours := self.line[key]) - theirs) < TOLERANCE:
            raise Mismatch(f"On {self.name}, {key} is {ours:.5f}, and the {part}'s {theirs:.5f}.")


@cache
def _world():
    """A world of one rank, whose agent hears nothing."""
    store = TCPStore(LOOPBACK, 0, is_master=True)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(store.port), GLOO_SOCKET_IFNAME="lo")
    quiet = {"stop_requested": False, "must_checkpoint": False, "leaving": False, "settings": None}
    world = World("cpu", RecoverySpec(), mock.Mock(Channel, store=store, **quiet), "secret")
    world.join()
    return world


def _load(folder, kind=AutoModelForCausalLM):
    model = kind.from_pretrained(folder, dtype=torch.float32).eval()
    if caps_scores(model.config):
        model.set_attn_implementation("eager")
    return model


@torch.no_grad()
def _logits(model, tokens):
    with own_attention(model):
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def _loss_alone(model, batch):
    """The mean loss with each sample by itself. Some models' own `labels` are not shifted."""
    losses = []
    for row, targets in enumerate(torch.tensor(batch.targets)):
        starts = [0] if batch.positions is None else (batch.positions[row] == 0).nonzero()[0]
        for start, end in zip(starts, [*starts[1:], len(targets)], strict=True):
            if len(trained := (targets[start:end] != IGNORED).nonzero()[:, 0]):
                logits = _logits(model, batch.inputs[row, start : start + trained[-1] + 1].tolist())
                wanted = targets[start:end][trained]
                losses.append(F.cross_entropy(logits[trained], wanted, reduction="none"))
    return float(torch.cat(losses).mean())


def _is_causal(model):
    whole, start = _logits(model, [*range(40, 64)]), _logits(model, [*range(40, 52)])
    return torch.allclose(whole[:12], start, atol=1e-4)


def _in_short(error):
    kind = "" if isinstance(error, BadInputError | Mismatch) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split())[:200]
