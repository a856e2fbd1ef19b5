"""One reader per caption file format, and the selection of columns from their records."""
