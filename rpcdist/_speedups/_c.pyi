# Each section declares what one C file adds to the module.

# fold.c

def fold(op: int, out: object, inputs: tuple[object, ...], portable: bool = False, /) -> bool: ...
