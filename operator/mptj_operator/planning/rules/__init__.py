"""The planner's rules, which `planner.plan` calls in order."""
