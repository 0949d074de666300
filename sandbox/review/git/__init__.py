"""Reading and merging git metadata in held changes."""
