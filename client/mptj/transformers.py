"""mptj's three calls, for Hugging Face's Trainer and for TRL's."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

import mptj
from mptj import _link


class Callback(TrainerCallback):
    """Reports each step and checkpoint. On a planned stop it saves, and exits the script.

    So what follows `trainer.train()` runs only once the training is finished.
    """

    def __init__(self) -> None:
        self._tokens_before = 0
        self._has_stepped = self._stopping = False
        self._unreported: dict[str, int] = {}
        """The figures of a finished step whose loss is about to be logged."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        takes_tokens = getattr(more.get("model"), "main_input_name", None) == "input_ids"
        if (
            _link.connection
            and takes_tokens
            and args.include_num_input_tokens_seen in ("no", False)
        ):
            args.include_num_input_tokens_seen = "all"
        self._tokens_before = state.num_input_tokens_seen
        if mptj.should_stop():  # From here on, no SIGTERM cuts a step short.
            raise SystemExit(0)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._unreported:  # Another callback called the logging off.
            self._report(state)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        tokens = state.num_input_tokens_seen - self._tokens_before
        self._tokens_before, self._has_stepped = state.num_input_tokens_seen, True
        self._unreported = {"tokens": tokens, "total_steps": state.max_steps}
        if not control.should_log:  # Reported now, a logged step would show an earlier step's loss.
            self._report(state)
        if not control.should_training_stop and mptj.should_stop():
            self._stopping = control.should_save = True
            control.should_evaluate = False  # The grace period is for the save.

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        if (loss := (more.get("logs") or {}).get("loss")) is not None:
            scaler = getattr(more.get("optimizer"), "scaler", None)
            scale = scaler.get_scale() if scaler else None
            self._report(state, loss=loss, loss_scale=scale)

    def on_substep_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._show_life(state)

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._show_life(state)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.is_world_process_zero:
            mptj.saved(state.global_step)
        if self._stopping:
            raise SystemExit(0)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """It may have stopped early, and what follows is no step."""
        self._report(state, total_steps=state.global_step)

    def _show_life(self, state: TrainerState) -> None:
        if self._has_stepped:  # The first step may compile, for longer than a hang is given.
            self._report(state)

    def _report(self, state: TrainerState, **figures: Any) -> None:
        mptj.report(state.global_step, **(self._unreported | figures))
        self._unreported = {}
