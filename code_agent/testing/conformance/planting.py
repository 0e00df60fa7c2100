"""Nothing of ours is in the workspace, and nothing is planted there."""

import pytest


@pytest.mark.asyncio
class TestPlanting:
    """Nothing of ours is in the workspace, and nothing is planted there."""
