"""Creating and upgrading a user's project: `init`, `upgrade` and the version pin."""
