"""Run with `make bench`. The method is in README.md."""
