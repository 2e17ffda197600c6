"""Device-side asserts, which break CUDA for the rest of the process.

A CPU kernel raises an ordinary error for a bad index. A CUDA kernel can only assert, and every later call that
needs a GPU then fails with the same error. CUDA reports the assert at some later call. Here the guilty call
reports it, as under CUDA_LAUNCH_BLOCKING=1.
"""

import re
import sys

from gpupin.in_job.simulator import driver
from gpupin.in_job.simulator.rules import Operator

_BAD_INDEX = r"(index|Target) -?\d+ is out of bounds|index out of range|out of range: tried to access index"
_INDEXING = (
    *("index", "index_put", "_index_put_impl", "index_select", "index_add", "index_copy", "index_fill"),
    *("embedding", "gather", "scatter", "scatter_add", "scatter_reduce", "take", "put"),
    *("nll_loss_forward", "nll_loss2d_forward"),
)
# For each operator, the errors of its CPU kernel that are asserts in its CUDA kernel.
_ASSERTS = {
    **dict.fromkeys(_INDEXING, _BAD_INDEX),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), r"valid range|idx < num_embeddings"),
    "multinomial": r"probability tensor contains|invalid multinomial distribution",
    "binary_cross_entropy": r"should be between 0 and 1",
    "_assert_async": r"^(?!Boolean value of Tensor)",
}
# These launch no kernel, so they still work while the allocator has memory in its cache.
_WITHOUT_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "set", "resize", "_unsafe_view"}


def before(operator: Operator) -> None:
    if operator.family not in _WITHOUT_KERNEL:
        driver.raise_if_broken()


def raise_if_assert(error: Exception, operator: Operator) -> None:
    """Given the error of a CPU kernel that ran for a GPU, fail as the CUDA kernel would if it asserts."""
    if operator.family in _ASSERTS and re.search(_ASSERTS[operator.family], str(error)):
        fail(operator.name, error)


def fail(kernel: str, error: Exception) -> None:
    # A real kernel prints its assertion too, and torch's exception does not repeat it.
    reason = str(error).partition("\n")[0]
    print(f"{kernel}: block: [0,0,0], thread: [0,0,0] Assertion `{reason}` failed.", file=sys.stderr)
    driver.process.error = "device-side assert triggered"
    driver.raise_if_broken()
