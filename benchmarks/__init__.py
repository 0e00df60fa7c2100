"""Speed and memory, beside the official SDKs. See docs/benchmarks.md."""
