"""The token cache: filling it shard by shard, and its format."""
