"""Data channels, which the waiting thread drives itself, and the large messages that they carry."""
