"""Running a user's own script in place of the trainer."""
