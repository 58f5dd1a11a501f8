"""The subcommands that use a run's model, which `paceline` and `paceline-trainer` both have."""
