"""The log's line about a round's layout."""

import pytest

from mptj_api.protocol.figures import Setup, Widths
from mptj_trainer.agent.logs.lines import Narrator
from mptj_trainer.ranks.channel import RankEvent

PLAIN = Widths(data=8, context=1, expert=1)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({}, []),
        ({"layout": PLAIN}, []),
        (
            {"layout": Widths(data=2, context=4, expert=8)},
            [
                "Layout: data 2, context 4, expert 8 (4 ranks split each row; 8 ranks split each "
                "block's experts)"
            ],
        ),
        (
            {"layout": PLAIN, "tiled_mlps": True, "offloaded_blocks": 9},
            ["Layout: data 8 (MLPs are tiled; 9 blocks keep their inputs in host memory)"],
        ),
    ],
)
def test_a_round_gets_one_line_if_it_is_not_plain_data_parallelism(fields, said):
    usual = {"precision": "bf16", "micro_batch_size": 1, "activation_checkpointing": "full"}
    setup = Setup(**usual, resumed_from_step=0, total_steps=9, **fields)
    _, *lines = Narrator().milestones(RankEvent(rank=0, setup=setup))
    assert lines == said
