"""The command line: one module for each command, loaded on demand."""
