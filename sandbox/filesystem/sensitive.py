"""File names that are sensitive in a sandbox-writable folder: those the host runs, and those that hold secrets."""

AUTORUN_REASON = "host tools run or load it automatically"
# Host programs run or obey these without being asked, so writing one is a delayed sandbox escape.
AUTORUN_NAMES = frozenset(
    {
        # This program's own config for the workspace.
        "sandbox.toml",
        # Read by shells, tool managers and git, on entering a folder or at login.
        *(".envrc", ".mise.toml", "mise.toml", ".bashrc", ".bash_profile", ".bash_login", ".profile"),
        *(".zshrc", ".zshenv", ".zprofile", ".gitconfig"),
        # Read by editors, on opening a folder.
        *(".vscode", ".idea", ".zed", ".devcontainer", ".nvim.lua", ".exrc", ".dir-locals.el"),
        # Coding agents' settings, which can name hooks and MCP servers to start.
        *(".mcp.json", ".claude", ".codex", ".cursor", ".gemini", ".agents", ".sandbox"),
    }
)
_EXAMPLE_WORDS = frozenset(
    {"example", "examples", "sample", "template", "tmpl", "dist", "defaults", "schema"}
)


def is_dotenv(name: str) -> bool:
    """Whether `name` is `.env` or `.env.*`, and not a template such as `.env.example`."""
    return name == ".env" or (name.startswith(".env.") and _EXAMPLE_WORDS.isdisjoint(name.lower().split(".")))
