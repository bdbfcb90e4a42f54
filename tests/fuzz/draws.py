"""Random calls of our kernels, against float64.

Every operand lies inside a larger buffer of NaN. A stray read spoils the result, and a stray write
shows in the buffer. Fresh results get their guard from `make sanitize`.
"""

import math
import os

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from tests.support import FLOATS, assert_rounded_once

CASES = int(os.environ.get("SOFTNPU_FUZZ_CASES", 100))
SEED = int(os.environ.get("SOFTNPU_FUZZ_SEED", 0))
GUARD = 70
# Vectors, register tiles, and the blocks of csrc/kernels/simd/.
EDGES = (4, 6, 8, 16, 32, 48, 64, 96, 128, 256, 384, 512, 1024, 1056, 2048, 8192)


class Draw:
    def __init__(self, data):
        self._draw = data.draw
        self._buffers = []
        torch.manual_seed(self.integer(0, 2**32 - 1))
        torch.set_num_threads(self.choice([1, 2, 1, 3, 2, 5]))
        self.dtype = self.choice([torch.float32, *FLOATS])

    def integer(self, least, most):
        return self._draw(st.integers(least, most))

    def choice(self, options):
        return options[self.integer(0, len(options) - 1)]

    def flag(self):
        return self._draw(st.booleans())

    def size(self, largest, least=1):
        """Beside a multiple of a tile, or else evenly spread on a logarithmic scale."""
        edges = [edge for edge in EDGES if edge < largest]
        if edges and self.flag():
            edge = self.choice(edges)
            size = edge * self.integer(1, min(3, largest // edge)) + self.integer(-1, 1)
        else:
            size = round((largest + 1) ** (self.integer(0, 100) / 100)) - 1
        return min(max(size, least), largest)

    def sizes(self, *largest, volume, least=1):
        """Whose product stays near `volume`. Any of them may be the long one."""
        sizes = [0] * len(largest)
        for index in self._draw(st.permutations(range(len(largest)))):
            sizes[index] = self.size(max(min(largest[index], volume), 1), least)
            volume //= max(sizes[index], 1)
        return sizes

    def floats(self, *shape, scale=1.0, dtype=None):
        return (torch.randn(shape) * scale).to(dtype or self.dtype)

    def on_device(self, values):
        """The values, as a view of a larger buffer."""
        order, strides, extent = list(range(values.dim())), [0] * values.dim(), 1
        is_dense = self.flag()
        if not is_dense and self.flag():
            order, extent = self._draw(st.permutations(order)), self.choice([1, 1, 2])
        for dim in reversed(order):
            strides[dim] = extent
            extent = extent * max(values.shape[dim], 1) + (
                0 if is_dense else self.choice([0, 0, 5])
            )
        geometry = values.shape, strides, GUARD + self.integer(0, 9)
        filler = math.nan if values.is_floating_point() else 1
        buffer = torch.full((extent + 3 * GUARD,), filler, dtype=values.dtype)
        buffer.as_strided(*geometry).copy_(values)
        self._buffers.append((buffer.npu(), buffer))
        return self._buffers[-1][0].as_strided(*geometry)

    def check_guards(self):
        for used, original in self._buffers:
            assert torch.equal(used.cpu().view(torch.uint8), original.view(torch.uint8))

    def compare(
        self, function, *operands, formula=None, gradients=True, saves_rounded=False, terms=()
    ):
        """`function` on the device is `formula` in float64, rounded once. So are its gradients.

        `saves_rounded` allows for a backward pass that starts from a rounded result. `terms` are
        the sizes of sums that may cancel, beside those of the results.
        """
        placed = [self.on_device(x).requires_grad_(gradients) for x in operands]
        exact = [x.double().requires_grad_(gradients) for x in operands]
        results = tree_leaves(function(*placed))
        expected = tree_leaves((formula or function)(*exact))
        terms = [torch.as_tensor(term, dtype=torch.float64) for term in terms]
        for result, reference in zip(results, expected, strict=True):
            assert_rounded_once(result, reference, self.dtype, terms=terms)
        if not gradients:
            return
        seeds = [self.floats(*it.shape) for it in expected]
        options = {"materialize_grads": True}
        grads = torch.autograd.grad(results, placed, list(map(self.on_device, seeds)), **options)
        wanted = torch.autograd.grad(expected, exact, [it.double() for it in seeds], **options)
        error = 1e-5 + 2 * torch.finfo(self.dtype).eps * saves_rounded
        for grad, reference, operand in zip(grads, wanted, operands, strict=True):
            assert_rounded_once(grad, reference, operand.dtype, error, [*terms, *wanted])

    def compare_in_place(self, function, *operands, formula=None, terms=()):
        """The same for what `function` leaves in its operands."""
        placed, exact = list(map(self.on_device, operands)), [x.double() for x in operands]
        terms = [*(x.clone() for x in exact), *(torch.tensor(it).double() for it in terms)]
        function(*placed)
        (formula or function)(*exact)
        for actual, reference, original in zip(placed, exact, operands, strict=True):
            assert_rounded_once(actual, reference, original.dtype, terms=terms)
            actual.copy_(original)


def fuzzed(check):
    """Turns a function of a Draw into a test, which runs on every instruction set."""

    @pytest.mark.kernels
    @pytest.mark.usefixtures("threads")
    @seed(SEED)
    @settings(
        max_examples=CASES, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.data())
    def test(data):
        check(draw := Draw(data))
        draw.check_guards()

    test.__name__ = check.__name__
    return test
