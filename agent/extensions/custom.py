"""Custom tools, from the config or an installed package. Each is a sandboxed command with JSON arguments on stdin."""

import json
import os
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Any

from sandbox.policy.extension_tables import CustomTool
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.policy.taint import Taint
from sandbox.util.errors import PolicyError
from sandbox.util.pathnames import within

from ..core.tool import Intent, ToolContext, ToolError, ToolOutput
from ..permissions.settings import Notify
from ..tools import results

ENTRY_POINT_GROUP = "sandbox.tools"


def find(policy: Policy, taint: Taint, notify: Notify) -> list["CommandTool"]:
    """An entry point names a dict with the keys of a `[tools.NAME]` table.

    Entry points are not loaded if the system policy lists the permitted tools.
    """
    tables: dict[str, CustomTool] = {}
    for entry_point in (
        () if "tools" in SystemPolicy.load().layer.tables else entry_points(group=ENTRY_POINT_GROUP)
    ):
        try:
            tables |= Policy(tools={entry_point.name: _load(entry_point, taint)}).tools
        except Exception as error:
            notify(f"the tool {entry_point.name} of an installed package is passed over: {error}")
    return [CommandTool(name, config) for name, config in sorted((tables | policy.tools).items())]


def _load(entry_point: EntryPoint, taint: Taint) -> Any:
    """Loading runs the module on the host. An editable install leaves that in a project's folder."""
    # Finding a top-level name imports nothing. Our own imports would not look outside the installed packages.
    name = entry_point.module.partition(".")[0]
    spec = PathFinder.find_spec(name) or find_spec(name)
    places = [*(spec.submodule_search_locations or [spec.origin or "/"])] if spec else []
    places += [str(entry_point.dist.locate_file(""))] if entry_point.dist else []
    for place in map(os.path.abspath, places):
        # No sandbox can write this installation, even where it lies in a workspace.
        if taint.is_hostile(place) and not within(os.path.realpath(place), os.path.realpath(sys.prefix)):
            raise PolicyError(
                f"a sandbox could have written {place}\ninstall a copy of it, without --editable"
            )
    return entry_point.load()


class CommandTool:
    def __init__(self, name: str, config: CustomTool) -> None:
        from jsonschema import Draft202012Validator, SchemaError
        from referencing import Registry

        self.name, self._config = name, config
        self.description, self.parameters = config.description, config.parameters
        try:
            Draft202012Validator.check_schema(config.parameters)
        except SchemaError as error:
            raise PolicyError(f"tools.{name}.parameters is not a JSON Schema: {error.message}") from None
        # With an empty registry, a remote $ref is not fetched from the host (SSRF).
        self._validator = Draft202012Validator(config.parameters, registry=Registry())

    def intent(self, arguments: Mapping[str, Any], context: ToolContext) -> Intent:
        if problems := [
            f"{error.json_path}: {error.message}" for error in self._validator.iter_errors(arguments)
        ]:
            raise ToolError(f"bad arguments ({'; '.join(problems[:5])})")
        return Intent("execute", json.dumps(arguments, ensure_ascii=False)[:200])

    def run(self, arguments: Mapping[str, Any], context: ToolContext) -> ToolOutput:
        config, stdin = self._config, json.dumps(arguments).encode()
        result = context.env.run(
            config.command, context.interrupt, timeout=config.timeout, input=stdin, cwd=context.env.workspace
        )
        if result.exit_code or result.blocked:
            return results.describe(result, context)
        return ToolOutput(result.stdout.decode(errors="replace").rstrip("\n"))
