"""Groups and their collectives.

A *team* is a set of workers that run operations in one order; a `Group` is a numbering of a team. Below
`verbs.py`, every rank is a world rank. Costs are given for p members and n bytes.
"""
