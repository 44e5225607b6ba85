"""One program for each library. Each uses that library at its best."""
