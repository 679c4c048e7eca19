"""No public name goes, and none comes unnoticed. docs/compatibility.md has the promise."""

import pytest
from pins import KINDS, pinned


@pytest.mark.parametrize("kind", KINDS)
def test_the_public_names_are_the_pinned_ones(kind):
    present = set(KINDS[kind]())
    gone, new = sorted(pinned(kind) - present), sorted(present - pinned(kind))
    assert not gone, f"users rely on these, so bring them back: {gone}"
    assert not new, f"make these private, or promise to keep them with ./dev pin: {new}"
