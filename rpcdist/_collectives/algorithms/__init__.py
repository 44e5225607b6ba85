"""The collectives, and the algorithms that move and reduce their data. Costs are for p members and n bytes."""
