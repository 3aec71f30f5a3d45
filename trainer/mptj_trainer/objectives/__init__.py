"""What a run minimizes. `base` has the interface, and each other objective a module."""
