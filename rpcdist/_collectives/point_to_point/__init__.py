"""Messages between two members. `operations.py` starts them, and `sender.py` and `receiver.py` are the two ends."""
