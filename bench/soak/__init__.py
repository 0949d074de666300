"""Many runs at once, each with a fault. See `__main__.py`."""
