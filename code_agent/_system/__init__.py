"""Processes, threads, event loops and imports."""
