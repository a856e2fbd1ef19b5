"""The `guidecap` command: one module per subcommand, and their shared options and output formats."""
