"""Holding the trainer's losses against those of the plain model, on each sample alone.

`architecture` does so on a tiny model before any data is prepared, and `real_model` on the run's
own model and rows, whenever `layouts` finds that due. Both use `comparison`. `fitting` first adapts
the trainer's path to the loaded model.

Only the start of a real sample has its losses compared, since the plain model's attention and
logits for a long sample may not fit the device. The tiny model covers windows and chunks that begin
later, and the gradient covers leaks. Nothing covers a later wrong loss that has no leak, as from a
GPU kernel, or from sparse attention that starts to select.
"""
