"""The coordinator's gRPC server."""
