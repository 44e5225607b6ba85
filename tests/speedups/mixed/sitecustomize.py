"""Turns the compiled module off in processes of odd rank. `pytest --speedups=mixed` puts this on their path."""

import os

if os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK", "")).endswith(tuple("13579")):
    os.environ.setdefault("RPCDIST_SPEEDUPS", "off")
