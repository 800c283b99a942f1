"""The `tensorkeep` command. Each subcommand is a function in `reading` or `writing`."""
