"""The rule for names of workers and jobs, which end up in other people's logs and terminals."""

_MAX_LENGTH = 255


def name_problem(name: str) -> str | None:
    """Return what is wrong with the name, such as "is empty", or None if it is fine."""
    if not name.strip():
        return "is empty"
    if len(name) > _MAX_LENGTH:
        return f"is longer than {_MAX_LENGTH} characters"
    if not name.isprintable():
        return "holds a control character"
    return None
