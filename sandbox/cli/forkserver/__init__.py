"""The warm parent, which spares each run Python's imports."""
