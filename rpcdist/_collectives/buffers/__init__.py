"""Turns users' arrays, tensors and objects into send and receive buffers."""
