"""Shared by all packages: errors, paths, file formats, atomic writes, progress, git and parameters."""
