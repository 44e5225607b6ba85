"""Views of arrays and tensors as bytes."""
