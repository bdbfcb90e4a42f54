"""A unittest.TestCase whose assertions understand tensors and arrays."""

import os
import random
import unittest
from numbers import Number
from typing import Any

import torch

from torch_npu.testing._compare import AbsoluteComparison, RelativeComparison
from torch_npu.testing.common_utils import set_npu_device


def run_tests() -> None:
    """Run the main module's tests with unittest, and exit."""
    unittest.main()


class TestCase(unittest.TestCase):
    """Seeds each test, and compares tensors within a tolerance, wherever they lie."""

    precision = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        """Select the tests' device, and keep its name in `npu_device`."""
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        """Seed `random` and torch from the variable SEED, or with 666."""
        seed = int(os.environ.get("SEED", 666))
        random.seed(seed)
        torch.manual_seed(seed)

    def _fail_if(self, mismatch: str | None, message: str | None) -> None:
        if mismatch:
            self.fail(f"{mismatch} : {message}" if message else mismatch)

    def _tolerance(self, prec: float | str | None, message: str) -> tuple[float, str]:
        """A string in the tolerance's place is the message, as unittest's signature has it."""
        if isinstance(prec, str):
            return self.precision, message or prec
        return self.precision if prec is None else prec, message

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Demand equal shapes, dtypes and NaN positions, and close values.

        Values fail when more than `size * prec` elements miss `prec` as an absolute bound, and
        more than that many miss it as a relative one. float16 uses `prec16`. For bfloat16, every
        element must be close, with `prec16` as both bounds.
        """
        self._fail_if(RelativeComparison(prec, prec16, auto_trans_dtype).mismatch(x, y), message)

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Demand that every element is within `prec`, by default `precision`, of its peer."""
        prec, message = self._tolerance(prec, message)
        exact = self.exact_dtype if exact_dtype is None else exact_dtype
        self._fail_if(AbsoluteComparison(prec, allow_inf, exact).mismatch(x, y), message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        """`assertEqual`, with the tolerance given as decimal `places` or as `delta`."""
        self.assertEqual(x, y, 10.0**-places if places else delta, msg or "", bool(allow_inf))

    def assertNotEqual(
        self, x: Any, y: Any, prec: float | str | None = None, message: str = ""
    ) -> None:
        """Demand that two tensors or numbers differ by more than `prec`, or others at all."""
        prec, message = self._tolerance(prec, message)
        if torch.is_tensor(x) and torch.is_tensor(y):
            self.assertGreater(x.numel(), 0, message)
            same = AbsoluteComparison(prec, True, False).mismatch(x, y) is None
            self._fail_if(f"the tensors are equal within {prec}" if same else None, message)
        elif not (isinstance(x, Number) and isinstance(y, Number) and abs(x - y) >= prec):  # type: ignore[operator]
            super().assertNotEqual(x, y, message)
