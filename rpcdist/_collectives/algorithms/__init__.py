"""The algorithms: what each member sends, receives and computes. Costs are for p members and n bytes."""
