"""What a rank does: `rank` starts a `round`, which runs the `loop`, which takes each `step`."""
