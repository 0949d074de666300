import difflib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sandbox_first_agent.core.tool import ToolError
from sandbox_first_agent.tools import patchformats

LINES = st.lists(st.sampled_from(["a\n", "b\n", "\n", "-- a\n", "++ b\n", " a\n", "@@\n"]), max_size=12)


@given(LINES, LINES, st.integers(0, 3))
def test_any_true_diff_gives_the_new_text(old, new, context):
    if patch := "".join(difflib.unified_diff(old, new, "a/f", "b/f", n=max(context, 1))):
        [parsed] = patchformats.parse(patch)
        assert patchformats.apply_hunks("".join(old), parsed.hunks) == "".join(new)


PIECES = ["--- a", "+++ b", "@@ -1,2 +1 @@", "@@", "-a", "+b", " a", "", "\\", "diff --git ", '--- "\\']
PIECES += ["*** Add File: x", "*** Update File: x", "*** End of File", "rename to "]


@given(
    st.sampled_from(["", "--- a\n+++ b\n@@\n", "*** Update File: x\n"]),
    st.lists(st.sampled_from(PIECES) | st.text(max_size=3)),
)
def test_any_patch_applies_or_is_a_tool_error(header, lines):
    """The headers let inputs get past the parser to `apply_hunks`. Any other exception fails the test."""
    with suppress(ToolError):
        for patch in patchformats.parse(header + "\n".join(lines)):
            assert isinstance(patchformats.apply_hunks("a\nb", patch.hunks), str)


@pytest.mark.parametrize("line", ["new file mode 120000", "GIT binary patch", "copy from y"])
def test_a_git_patch_that_would_be_misapplied_is_refused(line):
    template = "diff --git a/x b/x\n{}\n--- /dev/null\n+++ b/x\n@@ -0,0 +1 @@\n+text"
    assert patchformats.file_names(template.format("new file mode 100644")) == ["x"]
    with pytest.raises(ToolError, match="cannot be patched"):
        patchformats.parse(template.format(line))
