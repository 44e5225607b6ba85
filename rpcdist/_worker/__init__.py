"""Builds a worker from the layers below, and takes it down again."""
