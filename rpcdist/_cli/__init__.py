"""The `rpcdist` command."""
