"""The subcommands of `paceline`."""
