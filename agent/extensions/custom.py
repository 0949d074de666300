"""Tools from the config or from an installed package: a command in the sandbox, with its arguments on stdin."""

import json
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from sandbox.policy.extension_tables import CustomTool
from sandbox.policy.models import Policy
from sandbox.policy.system_policy import SystemPolicy
from sandbox.util.errors import PolicyError

from ..core.tool import Intent, ToolContext, ToolError, ToolOutput
from ..permissions.settings import Tell
from ..tools import shell

GROUP = "sandbox.tools"


def find(policy: Policy, tell: Tell) -> list["Custom"]:
    """An entry point names a dict with the keys of a `[tools.NAME]` table."""
    tables: dict[str, CustomTool] = {}
    for point in () if "tools" in SystemPolicy.load().layer.tables else entry_points(group=GROUP):
        try:
            tables |= Policy(tools={point.name: point.load()}).tools
        except Exception as error:
            tell(f"the tool {point.name} of an installed package is passed over: {error}")
    return [Custom(name, table) for name, table in sorted((tables | policy.tools).items())]


class Custom:
    def __init__(self, name: str, table: CustomTool) -> None:
        from jsonschema import Draft202012Validator, SchemaError
        from referencing import Registry

        self.name, self.description, self.parameters, self._table = (
            name,
            table.description,
            table.parameters,
            table,
        )
        try:
            Draft202012Validator.check_schema(table.parameters)
        except SchemaError as error:
            raise PolicyError(f"tools.{name}.parameters is not a JSON Schema: {error.message}") from None
        self._validator = Draft202012Validator(table.parameters, registry=Registry())  # It fetches no $ref.

    def intent(self, arguments: Mapping[str, Any], context: ToolContext) -> Intent:
        if problems := [
            f"{error.json_path}: {error.message}" for error in self._validator.iter_errors(arguments)
        ]:
            raise ToolError(f"bad arguments ({'; '.join(problems[:5])})")
        return Intent("execute", json.dumps(arguments, ensure_ascii=False)[:200])

    def run(self, arguments: Mapping[str, Any], context: ToolContext) -> ToolOutput:
        table, feed = self._table, json.dumps(arguments).encode()
        result = context.env.run(table.command, context.interrupt, timeout=table.timeout, input=feed)
        if result.exit_code or result.blocked:
            return shell.describe(result, context)
        return ToolOutput(result.stdout.decode(errors="replace").rstrip("\n"))
