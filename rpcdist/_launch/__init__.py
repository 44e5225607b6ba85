"""Starting the ranks of a job on this host, and making sure that none outlives whoever started it."""
