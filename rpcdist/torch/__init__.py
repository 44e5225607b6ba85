"""Stand-ins for `torch.distributed.rpc`, `.autograd`, `.optim` and `.nn`. Importing this imports torch."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("rpcdist.torch needs PyTorch: pip install 'rpcdist[torch]'")
    raise
