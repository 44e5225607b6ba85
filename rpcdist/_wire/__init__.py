"""How objects, arrays and exceptions become bytes, and back. Touches no socket."""
