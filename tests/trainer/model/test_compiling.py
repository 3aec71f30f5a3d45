"""A function with more graphs than Dynamo allows by default."""

import pytest
import torch

from mptj_trainer.parallel import tuning
from mptj_trainer.ranks.faults import ending_for


def test_every_shape_is_compiled_up_to_the_limit_and_one_more_is_an_error(monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, _inputs, options):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))
    monkeypatch.setattr(tuning, "MAX_GRAPHS", 10)
    limits = {"recompile_limit": 2, "accumulated_recompile_limit": 2}
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=False, **limits):
        double = tuning.compiled(lambda values: 2 * values)
        for length in range(10):
            double(torch.ones(length))
        assert len(graphs) == 10
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit) as caught:
            double(torch.ones(10))
    assert ending_for(caught.value, 1).possible_culprits == ["compile"]


def test_a_loop_over_experts_runs_uncompiled_past_the_limit(monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: real(f, backend="eager", dynamic=False))
    monkeypatch.setattr(tuning, "MAX_GRAPHS", 2)
    monkeypatch.setattr(tuning, "_MAX_GRAPHS_WITH_EXPERTS", 2)
    limits = {"recompile_limit": 2, "accumulated_recompile_limit": 2}
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=False, **limits):
        triple = tuning.compiled(lambda values: 3 * values, has_experts=True)
        assert [int(triple(torch.ones(tokens)).sum()) for tokens in (2, 3, 4, 5)] == [6, 9, 12, 15]
