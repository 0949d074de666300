"""Finds the repository's remotes, for `network.remotes`."""

from sandbox.discovery.findings import Findings


def find(findings: Findings) -> None:
    raise NotImplementedError
