import re

import pytest

from sandbox.util import regex


def test_a_lazy_pattern_is_compiled_at_its_first_use(monkeypatch):
    monkeypatch.setattr(regex, "_all", [])
    assert regex.lazy("a+", re.IGNORECASE).sub("b", "cAac") == "cbc"
    broken = regex.lazy("(")
    with pytest.raises(re.error):
        broken.match("")
    with pytest.raises(re.error):
        regex.compile_all()
