"""`mptj plan`: what fits on which GPU, without a GPU and without any weights."""

from mptj_cli.plan.model import is_plain_preset, model_shape, with_row_layers, with_rows_for_model
from mptj_cli.plan.pools import SHIPPED_POOLS, gpus_by_pool, pools_of, read_values
from mptj_cli.plan.report import short_count, show_plan

__all__ = [
    "SHIPPED_POOLS",
    "gpus_by_pool",
    "is_plain_preset",
    "model_shape",
    "pools_of",
    "read_values",
    "short_count",
    "show_plan",
    "with_row_layers",
    "with_rows_for_model",
]
