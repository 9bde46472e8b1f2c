import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def shares_memory(tensor, other):
    return tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


class Recording(TorchDispatchMode):
    """A fake CUDA graph: a replay repeats the recorded operations on the same memory, without the caller's code."""

    def __init__(self):
        super().__init__()
        self.operations, self.has_just_run = [], True  # unlike a real capture, recording also computes

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        # In inference mode, an operation that may be a view, such as `to`, arrives as one even when it copies.
        is_view = operation.is_view and shares_memory(tree_leaves(result)[0], arguments[0])
        if not (is_view or operation.namespace == "profiler"):
            self.operations.append((operation, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, arguments, options, recorded in [] if self.has_just_run else self.operations:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operation(*arguments, **options)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        self.has_just_run = False
