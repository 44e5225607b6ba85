"""The two nodes that carry an edge of the autograd graph from one worker to another.

A tensor that is sent leaves a *send node* behind, and arrives as the output of a *recv node* that knows its origin. In
a backward pass, the recv node sends its gradient to the origin, where the send node waits to pass it on.
"""

import threading
from typing import Any, NamedTuple

import torch

from rpcdist._base.errors import RpcdistError
from rpcdist.torch._autograd.contexts import Context, contexts

# The input of every recv node, so that the engine has a reason to run them.
with torch.inference_mode(False):
    ANCHOR = torch.zeros((), device="cpu", requires_grad=True)

# `running.local_pass` is the local backward pass that this thread runs.
running = threading.local()


class Origin(NamedTuple):
    context_id: int
    rank: int
    send_id: int


class _SendNode(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(node: Any, tensor: Any) -> Any:
        node.device = tensor.device
        return torch.empty((), device="cpu", dtype=torch.float32)  # so the node keeps the graph, not the data

    @staticmethod
    def backward(node: Any, _: Any) -> Any:
        gradient = running.local_pass.exchange.take(node.send_id)
        return None if gradient is None else gradient.to(node.device)


class _RecvNode(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(node: Any, anchor: Any, box: list[Any], origin: Origin) -> Any:
        node.rpcdist_origin = origin
        node.set_materialize_grads(False)
        return box.pop()  # a tensor that came as an argument would be returned as a view

    @staticmethod
    def backward(node: Any, gradient: Any) -> Any:
        local_pass = getattr(running, "local_pass", None)
        if local_pass is None:
            raise RpcdistError(
                "This backward pass reached a tensor from another worker. Use "
                "rpcdist.torch.autograd.backward(context_id, [loss]), or detach() the tensor."
            )
        local_pass.send_gradient(node.rpcdist_origin, gradient)
        return None, None, None


def add_send_node(context: Context, rank: int, tensor: Any) -> tuple[Any, ...] | None:
    """Record a tensor that `rank`, this worker, sends. Returns the receiver's call, as `TensorHook.track` does."""
    with torch._C.DisableTorchFunctionSubclass():
        output = _SendNode.apply(tensor)
    with context.lock:
        if context.closed:
            return None
        send_id = output.grad_fn.send_id = len(context.sends)
        output.grad_fn._set_sequence_nr(send_id)  # the engine then runs the newest send node first
        context.sends.append(output)
    return add_recv_node, context.id, rank, send_id


def add_recv_node(tensor: Any, context_id: int, rank: int, send_id: int) -> Any:
    context = contexts().enter(context_id)
    origin = Origin(context_id, rank, send_id)
    if context is None:
        return tensor.requires_grad_()
    if isinstance(tensor, torch.nn.Parameter):  # modules and optimizers need it to be a leaf
        context.received_parameters[tensor] = origin
        return tensor.requires_grad_()
    with torch.enable_grad():  # a result is unpickled by whoever waits for it, in whatever mode
        return _RecvNode.apply(ANCHOR, [tensor], origin)
