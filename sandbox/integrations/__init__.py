"""Adapters that let third-party frameworks use this sandbox."""
