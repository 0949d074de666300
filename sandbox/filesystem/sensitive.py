"""The names, inside a writable folder, that the host runs or trusts unasked, and those that hold secrets."""

AUTORUN_NAMES = frozenset(
    {
        "sandbox.toml",
        # Shells and tool managers, on entering a folder or at log-in.
        *(".envrc", ".mise.toml", "mise.toml", ".bashrc", ".bash_profile", ".bash_login", ".profile"),
        *(".zshrc", ".zshenv", ".zprofile", ".gitconfig"),
        # Editors, on opening a folder.
        *(".vscode", ".idea", ".zed", ".devcontainer", ".nvim.lua", ".exrc", ".dir-locals.el"),
        # Agents' settings, which can name hooks and servers.
        *(".mcp.json", ".claude", ".codex", ".cursor", ".gemini", ".agents", ".sandbox"),
    }
)
_EXAMPLE_WORDS = frozenset(
    {"example", "examples", "sample", "template", "tmpl", "dist", "defaults", "schema"}
)


def is_dotenv(name: str) -> bool:
    """`.env` and `.env.*`, but not an example of one."""
    return name == ".env" or (name.startswith(".env.") and _EXAMPLE_WORDS.isdisjoint(name.lower().split(".")))
