"""Collectives and messages at every size, beside MPI. See `python -m tests.benchmarks.grid --help`."""
