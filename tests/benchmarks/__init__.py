"""rpcdist beside its peers. Run `make bench`, or `python -m tests.benchmarks --help`."""
