"""The callee's side of a call."""
