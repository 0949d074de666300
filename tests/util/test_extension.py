import subprocess
import sys


def test_pydantic_core_is_whole_when_it_is_imported_afterwards():
    source = """
from sandbox.util.extension import pydantic_extension
import pydantic_core
print(pydantic_core._pydantic_core.ValidationError is pydantic_extension.ValidationError)
"""
    assert subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stdout == "True\n"
