"""The Python API: `Captioner`, which adds a project's staleness check to an exported captioner."""
