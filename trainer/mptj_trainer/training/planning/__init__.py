"""What a round decides before its model has weights."""
