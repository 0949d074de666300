"""The macOS backend: each command runs under a Seatbelt profile."""
