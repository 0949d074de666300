"""macOS: a Seatbelt profile around each command."""
