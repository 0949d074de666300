"""File names that are sensitive in a sandbox-writable folder: those the host runs, and those that hold secrets."""

from sandbox.util.pathnames import within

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


# Where programs keep credentials, relative to home. No list is complete: these are the well-known ones.
_CREDENTIAL_STORES = (
    *(
        ".ssh",
        ".gnupg",
        ".aws",
        ".azure",
        ".kube",
        ".docker",
        ".config/containers",
        ".local/share/containers",
        ".config/gcloud",
        ".config/gh",
        ".password-store",
    ),
    *(
        ".netrc",
        ".git-credentials",
        ".npmrc",
        ".pypirc",
        ".pgpass",
        ".vault-token",
        ".cargo/credentials.toml",
    ),
    *(".local/share/keyrings", ".mozilla", ".config/google-chrome", ".claude", ".codex", "Library/Keychains"),
)


def risk_of_grant(key: str, path: str) -> str | None:
    """Why `learn` does not propose this item of `read`, `write` or `sockets`, which may start with `~/` or `./`."""
    if key == "sockets":
        return "a socket may give control of the host"
    stores = (f"~/{name}" for name in _CREDENTIAL_STORES)
    if is_dotenv(path.rpartition("/")[2]) or any(within(path, each) or within(each, path) for each in stores):
        return "it holds credentials"
    # In a writable workspace, only a protected path is refused.
    return AUTORUN_REASON if key == "write" and path.startswith(("./", "~/.")) else None
