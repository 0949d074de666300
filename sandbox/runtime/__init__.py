"""Manages a run from start to end, for both the command line and the library."""
