"""Sandboxes for other people's frameworks."""
