"""Opens authenticated connections between workers."""
