"""Reading a run from the workspace, a commit or an experiment, and detecting stale outputs."""
