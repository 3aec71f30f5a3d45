"""Direct preference optimization with TRL. Only the callback and three variables are mptj's."""

import argparse
import os
from pathlib import Path

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from mptj.transformers import Callback


def last_whole_checkpoint(folder: Path) -> str | None:
    """A crash may have cut the newest short. Under DDP, rank 0 writes the Trainer's state last."""
    states = folder.glob("checkpoint-*/trainer_state.json")
    whole = [state.parent for state in states if state.read_text().endswith("\n}\n")]
    newest = max(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)
    return str(newest) if newest else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a name on the Hub, or a folder")
    parser.add_argument("--data", default="preferences.jsonl", help="relative to this script")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--pairs", type=int, default=8, help="in a step, over all ranks")
    parser.add_argument("--rate", type=float, default=5e-6)
    args = parser.parse_args()

    output, ranks = Path(os.environ["MPTJ_OUTPUT"]), int(os.environ["WORLD_SIZE"])
    config = DPOConfig(
        output_dir=str(output / "checkpoints"),
        max_steps=args.steps,
        per_device_train_batch_size=max(args.pairs // ranks, 1),
        learning_rate=args.rate,
        bf16=os.environ["MPTJ_PRECISION"] == "bf16",
        fp16=os.environ["MPTJ_PRECISION"] == "fp16",
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_steps=20,
        save_total_limit=2,
        disable_tqdm=True,
        report_to="none",
    )
    pairs = Dataset.from_json(str(Path(__file__).parent / args.data))
    trainer = DPOTrainer(args.model, args=config, train_dataset=pairs, callbacks=[Callback()])
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(output / "checkpoints"))
    trainer.save_model(str(output / "model"))


if __name__ == "__main__":
    main()
