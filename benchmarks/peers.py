"""The trainer's peers. Each runs in every rank, and returns the time at which each step ended.

`after_step` is called at those times.
"""

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.workload import BETAS, LEARNING_RATE, MAX_GRAD_NORM, WEIGHT_DECAY, Workload
from mptj_api.spec import LoraSpec

_LOSS_CHUNK = 4096


def _model(workload: Workload) -> Any:
    """With LoRA, the frozen weights are in BF16, as people load them."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if workload.lora else torch.float32
    with torch.device(workload.device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**workload.config), dtype=dtype
        )
    if workload.peer_saves_memory:
        model.loss_function = _loss_in_chunks
    if not workload.lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=LoraSpec().rank, target_modules="all-linear"))


def _loss_in_chunks(
    logits: torch.Tensor, labels: torch.Tensor, num_items_in_batch: int | None = None, **_: Any
) -> torch.Tensor:
    """transformers' own loss, without several copies of all logits in FP32."""

    def summed(some: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(some.float(), targets, reduction="sum")

    targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    chunks = zip(logits.flatten(0, 1).split(_LOSS_CHUNK), targets.split(_LOSS_CHUNK), strict=True)
    losses = torch.stack([checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks])
    return losses.sum() / (num_items_in_batch or len(targets))


def bare_fsdp2(
    workload: Workload, *, after_step: Callable[[], object] = lambda: None
) -> list[float]:
    """FP32 on CPUs, in one pass: forward, backward, clip, fused AdamW. Nothing is logged."""
    model, mesh = _model(workload), init_device_mesh("cpu", (workload.ranks,))
    blocks = model.model.layers
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=block is not blocks[-1])
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, BETAS, weight_decay=WEIGHT_DECAY, fused=True
    )
    ends = []
    for batch in torch.from_numpy(workload.tokens()[:-1]).split(workload.rows):
        rows = batch.chunk(workload.ranks)[dist.get_rank()]
        model(input_ids=rows, labels=rows).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
        after_step()
    dist.barrier()
    return ends


def hugging_face(
    workload: Workload,
    compile_backend: str | None = None,
    *,
    after_step: Callable[[], object] = lambda: None,
) -> list[float]:
    """`Trainer` with its defaults. On several ranks that is DDP."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            uses_ddp = isinstance(trainer.model_wrapped, DistributedDataParallel)
            if uses_ddp != (workload.ranks > 1):
                raise RuntimeError(f"Trainer ran {type(trainer.model_wrapped)}")
            if workload.device == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
            after_step()

    if workload.ranks == 1:
        del os.environ["LOCAL_RANK"]  # With it, Trainer would pay for DDP on a single GPU.
    share = workload.rows // workload.ranks
    micro = workload.micro_batch_size or share
    rows = [{"input_ids": row, "labels": row} for row in torch.from_numpy(workload.tokens()[:-1])]
    with tempfile.TemporaryDirectory() as output:
        arguments = TrainingArguments(
            output,
            max_steps=workload.steps,
            per_device_train_batch_size=micro,
            gradient_accumulation_steps=share // micro,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            adam_beta1=BETAS[0],
            adam_beta2=BETAS[1],
            weight_decay=WEIGHT_DECAY,
            max_grad_norm=MAX_GRAD_NORM,
            bf16=workload.mode == "bf16",
            gradient_checkpointing=workload.peer_saves_memory,
            torch_compile_backend=compile_backend,
            use_cpu=workload.device == "cpu",
            ddp_find_unused_parameters=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(_model(workload), arguments, train_dataset=rows, callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    if workload.ranks > 1:
        dist.barrier()
    return ends
