"""Comparing runs and captioners: `compare`, `evaluate` and the leaderboard."""
