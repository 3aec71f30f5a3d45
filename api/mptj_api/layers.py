"""What a logged step tells of the model's layers."""

from mptj_api.wire import Record


class LayerFigures(Record):
    """The worst few layers of a logged step."""
