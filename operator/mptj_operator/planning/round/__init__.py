"""One round: its beginning, its members' reports, and its end."""
