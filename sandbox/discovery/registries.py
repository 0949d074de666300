"""Finds the package managers' registries, for `network.registries`."""

from sandbox.discovery.findings import Findings


def find(findings: Findings) -> None:
    raise NotImplementedError
