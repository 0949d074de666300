"""Copies the user's settings for package managers."""

from sandbox.filesystem.user_settings import SettingsSource, UserSettings


def settings(source: SettingsSource) -> UserSettings:
    return UserSettings()


def preload() -> None:
    """Do in advance, for the fork server, the work that every start repeats."""
