"""Copies the settings by which version managers and languages find their programs and packages."""

from sandbox.filesystem.user_settings import SettingsSource, UserSettings


def settings(source: SettingsSource) -> UserSettings:
    return UserSettings()


def preload() -> None:
    """Do in advance, for the fork server, the work that every start repeats."""
