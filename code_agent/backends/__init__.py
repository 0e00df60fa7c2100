"""Where the built-in tools find files and run commands. See docs/backends.md."""
