"""Two users' scripts in one file, which is copied to the claim: `ddp` or `trainer`."""

import os
import sys
import time
from pathlib import Path

import torch

OUTPUT = Path(os.environ["MPTJ_OUTPUT"])


def pace():
    """So that the job outlasts all that a test does to it."""
    time.sleep(0 if (OUTPUT / "hurry").exists() else 0.25)


def ddp():
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model, rank = torch.nn.Linear(4, 1), torch.distributed.get_rank()
    first, saved = 0, OUTPUT / "state.pt"
    if saved.exists():
        first, weights = torch.load(saved)
        model.load_state_dict(weights)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(first + 1, 401):
        pace()
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + rank))
        (wrapped(inputs)[:, 0] - inputs.sum(1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            torch.save((step, model.state_dict()), OUTPUT / "next.pt")
            (OUTPUT / "next.pt").replace(saved)
    torch.distributed.destroy_process_group()


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from mptj.transformers import Callback

    class Model(torch.nn.Embedding):
        main_input_name = "input_ids"

        def forward(self, input_ids, labels):
            logits = super().forward(input_ids).flatten(0, 1)
            return {"loss": torch.nn.functional.cross_entropy(logits, labels.flatten())}

    class Witness(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            pace()
            if state.is_world_process_zero:
                with (OUTPUT / "steps").open("a") as file:
                    file.write(f"{os.environ['MPTJ_ROUND']} {state.global_step}\n")

    rows = [{"input_ids": row, "labels": row} for row in torch.arange(512).view(64, 8) % 16]
    settings = {"max_steps": 600, "save_steps": 10, "logging_steps": 1, "learning_rate": 0.05}
    arguments = TrainingArguments(
        OUTPUT / "checkpoints", use_cpu=True, disable_tqdm=True, save_total_limit=2, **settings
    )
    job = Trainer(Model(16, 16), arguments, train_dataset=rows, callbacks=[Witness(), Callback()])
    # What `fp16=True` sets on a GPU. Accelerate refuses that on a CPU.
    job.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    whole = [path.parent for path in OUTPUT.glob("checkpoints/*/trainer_state.json")]
    last = max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
    job.train(resume_from_checkpoint=last and str(last))


{"ddp": ddp, "trainer": trainer}[sys.argv[1]]()
