"""Moves frames and bulk bytes between workers. Knows no message's meaning."""
