"""Suspect steps: withheld on the device, replayed, compared, and explained."""
