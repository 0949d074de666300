"""Isolation backends. Each compiles a SandboxSpec into an inspectable Plan, and launches that as an Instance."""
