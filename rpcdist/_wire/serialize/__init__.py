"""Pickling of objects, functions, exceptions and tensors."""
