"""Threads, event loops and futures. Knows nothing of workers or sockets."""
