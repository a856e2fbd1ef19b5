"""What the stage runner tracks: code fingerprints, stage inputs, model revisions and dataset access."""
