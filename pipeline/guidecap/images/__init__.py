"""Image decoding, duplicate detection, image encoders and the feature store."""
