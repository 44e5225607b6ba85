"""The coordinator's gRPC client."""
