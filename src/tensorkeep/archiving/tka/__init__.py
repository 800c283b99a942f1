"""The format of `tensorkeep archive`, which docs/archive-format.md specifies."""
