"""A rule holds, or is refused."""

import pytest


@pytest.mark.asyncio
class TestRules:
    """A rule holds, or is refused."""
