"""What a task changed on disk: snapshots, diffs, undo, and taking turns in a folder."""
