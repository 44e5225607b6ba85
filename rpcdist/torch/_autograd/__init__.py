"""Distributed autograd: contexts, the nodes that join graphs across workers, and the backward pass."""
