import math

import numpy as np
import pytest
import torch

from mptj_trainer.step.suspects.explanation import verdict_on, worst_rows


def rows_with(loss, gradient):
    """Rows 10 to 14, dealt to two ranks. The fourth is as given, and the last place is padding."""
    rows = torch.tensor([[[30, 1], [31, 1.1], [29, 0.9]], [[30, 1], [loss, gradient], [0, 0]]])
    targets = torch.tensor([[10, 10, 10], [10, 10, 0]])
    return worst_rows(np.arange(10, 15), rows, targets)


@pytest.mark.parametrize(
    ("row", "totals", "verdict"),
    [
        ((90, 1), (5, 1), "data"),
        ((30, 9), (3, 9), "data"),
        ((90, math.inf), (5, math.inf), "data"),
        ((30, math.inf), (3, math.inf), "precision"),
        ((math.inf, math.inf), (math.inf, math.inf), "precision"),
        ((33, 1.2), (3, 9), "unexplained"),
    ],
)
def test_verdicts(row, totals, verdict):
    rows = rows_with(*row)
    assert verdict_on(torch.tensor(totals), (4, 2), rows) == verdict
    assert [each.row for each in rows if each.stands_out] == [13] * (verdict != "unexplained")
