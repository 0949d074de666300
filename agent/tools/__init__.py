"""The built-in tools. Every one acts inside the sandbox or through its proxy."""
