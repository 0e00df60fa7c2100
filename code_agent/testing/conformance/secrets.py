"""Secrets are closed by default."""

import pytest


@pytest.mark.asyncio
class TestSecrets:
    """Secrets are closed by default."""
