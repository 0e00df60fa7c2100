"""Confines commands, as a policy says."""
