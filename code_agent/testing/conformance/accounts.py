"""Whose key pays, and where it goes."""

import pytest


@pytest.mark.asyncio
class TestAccounts:
    """Whose key pays, and where it goes."""
