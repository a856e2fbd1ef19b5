"""The decoder interface, the built-in models in `models`, and their storage."""
