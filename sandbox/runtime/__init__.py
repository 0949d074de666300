"""One run from start to end, for the command line and for the library."""
