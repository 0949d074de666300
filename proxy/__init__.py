"""The egress proxy: the only way from a sandbox to the network. It always runs as a separate process.

Its security decisions are in `checks.py` and `enforcer.py`. The other modules move bytes and call those.
"""
