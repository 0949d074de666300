"""The owner of a sandbox that runs several commands. It holds the session, and serves the protocol to clients."""
