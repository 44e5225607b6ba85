"""Calls and remote references."""
