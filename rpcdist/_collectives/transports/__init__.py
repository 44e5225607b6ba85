"""The transports that carry a communicator's bytes, one for each backend."""
