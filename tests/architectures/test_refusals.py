"""A refusal passes only if its cause is the architecture."""

import errno
from unittest import mock

import pytest
import torch

from mptj_api.errors import BadInputError
from tests.architectures import judging, models


def allocate_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8, device="cpu")


@pytest.mark.parametrize("fault", [allocate_too_much, TypeError("A bug of ours.")])
def test_a_build_that_fails_only_with_our_code_is_a_failure(fault, tmp_path):
    with mock.patch.object(models, "build_empty", side_effect=fault):
        outcome, detail = judging._judge("llama", tmp_path)
    assert outcome == judging.FAILED
    assert detail.startswith("No tiny model")


def test_a_build_that_the_host_fails_for_transformers_too_is_a_failure(tmp_path):
    with mock.patch.object(models.AutoModelForCausalLM, "from_config", side_effect=MemoryError):
        outcome, detail = judging._judge("llama", tmp_path)
    assert outcome == judging.FAILED
    assert detail.startswith("No tiny model: MemoryError")


@pytest.mark.parametrize(
    ("cause", "outcome"),
    [
        (allocate_too_much, judging.FAILED),
        (OSError(errno.ENOSPC, "No space left on device"), judging.FAILED),
        (AttributeError("The config has no such field."), judging.REFUSED),
    ],
)
def test_a_refusal_is_judged_by_the_error_behind_it(cause, outcome, tmp_path):
    def refuse(*_):
        try:
            mock.Mock(side_effect=cause)()
        except Exception as error:
            raise BadInputError("The model is refused.") from error

    with mock.patch.multiple(judging, save_tiny=lambda *_: False, _hold_text=refuse):
        assert judging._judge("llama", tmp_path)[0] == outcome
