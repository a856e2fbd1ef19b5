"""The schema of the whole params.yaml. Each section's schema is in the package that reads it."""
