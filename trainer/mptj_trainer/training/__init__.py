"""What a rank does: `rank` starts a `round`, which has `assembly` build the loop, and runs that."""
