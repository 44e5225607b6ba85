"""Stubs written by proto/generate.sh."""
