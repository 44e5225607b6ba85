"""Communicators: a group's ranks, the order of its operations, and how it fails."""
