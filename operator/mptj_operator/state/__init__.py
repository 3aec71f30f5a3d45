"""What the planner sees, and the actions that it returns."""
