"""The user, the project and the servers that docs/recipes.md assumes."""

import glob
import os
import subprocess

from support import registries
from support.agent_models import AgentModel, install_agents
from support.env import SECRET, put
from support.forges import HttpsForge
from support.origins import Origin, daemon


def prepare(env):
    """Returns a function that checks what the recipes have done."""
    install_agents(env)
    model, forge = AgentModel(env, port=443), HttpsForge(env, "git.example.com")
    mirror = Origin(env, "mirror.example.com")
    model.stand_in_for("api.anthropic.com", "api.openai.com", "git.example.com", "mirror.example.com")
    env.environ |= dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), SECRET)

    registries._python(packages := env.root / "packages")
    mirror.routes = registries._EveryPath(lambda request: registries._mirror(request, packages))
    index = mirror.url.replace("//", f"//me:{SECRET}@")
    put(env.home / ".config/pip/pip.conf", f"[global]\nindex-url = {index}/private-pypi/simple\n")
    put(env.home / ".aider.conf.yml", "edit-format: whole\n")
    put(env.work / "requirements.txt", "words\n")
    put(env.work / "Makefile", "test:\n\t.venv/bin/words > tested\n")
    env.repo()
    env.host(f"git remote add origin {forge.url}")
    forge.store_login()
    _postgres(env)

    def check():
        assert {call["path"].partition("?")[0] for call in model.calls} == {
            *("/v1/messages", "/v1/responses", "/v1/chat/completions")
        }
        assert model.keys == {SECRET} and "first" in forge.log("private.git")
        assert (env.work / "made.txt").exists() and "hello" in (env.work / "tested").read_text()

    return check


def _postgres(env):
    """It refuses to run as root."""
    folder = os.path.dirname(max(glob.glob("/usr/lib/postgresql/*/bin/initdb")))
    as_user, data = ["unshare", "--map-user=65534"], env.root / "database"
    subprocess.run([*as_user, f"{folder}/initdb", "-NU", "postgres", data], check=True, env=env.environ)
    daemon(env, [*as_user, f"{folder}/postgres", "-D", data, "-k", "", "-p", 5432], 5432)
