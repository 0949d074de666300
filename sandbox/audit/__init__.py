"""The record of each run: writing, finding and reading it."""
