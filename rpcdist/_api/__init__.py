"""The public functions and classes. This is the only layer that knows the process's current worker."""
