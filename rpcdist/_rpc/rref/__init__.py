"""Remote references and their counts."""
