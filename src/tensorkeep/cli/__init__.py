"""The `tensorkeep` command. Each subcommand is a function in `reading`, `writing` or `runs`."""
