"""Finds the members that a collective is waiting for."""
