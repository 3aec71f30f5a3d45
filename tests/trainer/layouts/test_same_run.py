"""One run goes from layout to layout, and has the figures of one plain process."""

import pytest
import torch

from tests.trainer import reference
from tests.trainer.layouts.models import assert_same, job, take_through

CONTEXTS = [(2, 2, 1), (3, 3, 1), (4, 2, 1), (4, 4, 1)]
EXPERTS = [(2, 1, 2), (2, 2, 2), (3, 1, 3), (3, 3, 3)] + [
    (4, context, expert) for context in (1, 2, 4) for expert in (2, 4)
]


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("dense", CONTEXTS),
        ("windowed", CONTEXTS),
        ("hybrid", CONTEXTS),
        ("experts", CONTEXTS + EXPERTS),
        ("sinks", [(3, 3, 1), (4, 2, 4), (4, 4, 2)]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_every_layout_gives_the_plain_loops_figures_and_model(new_spec, tmp_path, kind, layouts):
    spec = job(new_spec, tmp_path, kind, steps=len(layouts))
    take_through(spec, layouts)
    model = reference.load_model(spec.model.uri)
    assert_same(spec, *reference.plain_loop(spec, tmp_path, model))
    exported = reference.load_model(f"{spec.output.uri}/model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
