"""The exported captioner: its directory format, its integrity checks and inference with it."""
