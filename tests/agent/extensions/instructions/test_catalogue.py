from types import SimpleNamespace

import pytest
from sandbox_first_agent.extensions.instructions.catalogue import Catalogue
from sandbox_first_agent.extensions.instructions.omissions import Omissions


@pytest.mark.parametrize(
    ("count", "notice"), [(3, ""), (40, "cut to 160"), (400, "left out"), (2000, "not listed")]
)
def test_a_listing_fits_the_context_and_what_it_lacks_is_named_and_can_be_found(count, notice):
    shown = []
    omissions = Omissions("/w", shown.append)
    entries = {
        f"name-{number}": SimpleNamespace(description=f"topic{number}. " * 50) for number in range(count)
    }
    catalogue = Catalogue("skill", omissions)
    assert len(catalogue.listing(entries, 32_000)) < 8100
    omissions.flush()
    assert notice in "".join(shown) and bool(shown) == bool(notice)
    assert f"name-{count - 1}:" in str(catalogue.no_such(f"Topic{count - 1}.", entries))
