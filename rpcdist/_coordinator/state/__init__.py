"""The coordinator's state machines. They do no I/O."""
