"""Copy paths: the ways in which a data channel's chunks reach the peer."""
