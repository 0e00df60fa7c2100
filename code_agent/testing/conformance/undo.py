"""Undo takes back the task's change, and nothing else."""

import pytest


@pytest.mark.asyncio
class TestUndo:
    """Undo takes back the task's change, and nothing else."""
