"""Withholding a suspect step's update, and all behind it, with no wait for the device."""

import torch
from torch import Tensor

from mptj_trainer.numerics.spikes import WINDOW_STEPS, Recent, limits_of


class Gate:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._window = self._shut = torch.empty(0)
        self._alarm = torch.zeros((), dtype=torch.bool, pin_memory=device.type == "cuda")

    @property
    def is_known_shut(self) -> bool:
        """Whether the device has come to a suspect step. The host may learn of that late."""
        return bool(self._alarm)

    def open(self, recent: Recent) -> None:
        """Let updates through again. Every result must have been read."""
        self._window = recent.window().to(self._device)
        self._shut = torch.zeros((), dtype=torch.bool, device=self._device)
        self._alarm.zero_()

    def withholds(self, figures: Tensor, *, forgives_overflow: bool) -> Tensor:
        """Return, on the device, whether to withhold a step with this loss and gradient norm."""
        if forgives_overflow:
            figures = torch.stack([figures[0], figures[1].nan_to_num(0, posinf=0)])
        self._shut = self._shut | ~(figures <= limits_of(self._window)).all()
        self._alarm.copy_(self._shut, non_blocking=True)
        self._window = torch.cat([self._window[1 - WINDOW_STEPS :], figures[None]])
        return self._shut
