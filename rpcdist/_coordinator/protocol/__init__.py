"""What the coordinator's client and server share."""
