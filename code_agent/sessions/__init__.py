"""Sessions: vendor-neutral transcripts, the stores that keep them, and handoff between adapters."""
