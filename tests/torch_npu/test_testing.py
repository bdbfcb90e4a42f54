"""torch_npu.testing: its comparisons must be able to fail."""

import unittest

import numpy as np
import pytest
import torch

from torch_npu.testing import common_distributed, common_utils, decorator, testcase

CASE = testcase.TestCase()
NAN, INF = float("nan"), float("inf")


def with_misses(count, dtype=np.float32, value=1.0, error=0.5):
    x = np.full(20_000, value, dtype)
    y = x.copy()
    y[:count] += error
    return x, y


def bf16(*values):
    return torch.tensor(values, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("x", "y", "passes"),
    [
        (*with_misses(2), True),
        (*with_misses(3), False),
        (*with_misses(20, np.float16), True),
        (*with_misses(21, np.float16), False),
        (*with_misses(20_000, value=1e6), True),
        (*with_misses(20_000, value=0, error=9e-5), True),
        (*with_misses(20_000, value=0, error=2e-4), False),
        (np.zeros(2), np.zeros((1, 2)), False),
        (np.zeros(2), np.zeros(2, np.float32), False),
        (np.array([NAN, 1]), np.array([NAN, 1]), True),
        (np.array([NAN, 1]), np.array([1, NAN]), False),
        (np.array([INF]), np.array([1.0]), False),
        (np.array([True]), np.array([False]), False),
        (np.zeros(1, np.complex64), np.zeros(1, np.complex64), False),
        (bf16(1, 2), bf16(1, 2), True),
        (bf16(1, 2), bf16(1, 2.02), False),
        (bf16(1, 2), torch.tensor([1.0, 2]), False),
        ([torch.ones(1), torch.ones(1)], [torch.ones(1), torch.zeros(1)], False),
        (torch.ones(2), [1, 1], True),
        (1.0, 1.1, False),
    ],
)
def test_rtol_equal(x, y, passes):
    if passes:
        CASE.assertRtolEqual(x, y)
    else:
        with pytest.raises(AssertionError):
            CASE.assertRtolEqual(x, y)


@pytest.mark.parametrize(
    ("x", "y", "passes"),
    [
        (torch.ones(2), torch.ones(2).half(), True),
        (torch.ones(2), torch.ones(2) + 2e-5, False),
        (torch.ones(2), torch.ones(1, 2), False),
        (torch.tensor([NAN]), torch.tensor([NAN]), True),
        (torch.tensor([NAN]), torch.tensor([0.0]), False),
        (torch.tensor([INF]), torch.tensor([INF]), False),
        (torch.tensor([True]), torch.tensor([False]), False),
        (torch.eye(2).to_sparse(), torch.eye(2).to_sparse() * 2, False),
        (torch.tensor(1.0), 1, True),
        (np.ones((2, 2)), np.ones((2, 2)) + 1e-6, True),
        (np.ones((2, 2)), np.eye(2), False),
        ([1, 2], [1, 2, 3], False),
        ({"a": 1.0}, {"a": 1.1}, False),
        ("ab", "ac", False),
        (torch.half, torch.float, False),
    ],
)
def test_equal(x, y, passes):
    if passes:
        CASE.assertEqual(x, y)
    else:
        with pytest.raises(AssertionError):
            CASE.assertEqual(x, y)


def test_options_of_the_assertions():
    x = torch.tensor([INF, 1], device="npu")
    CASE.assertEqual(x, x + 0.1, 0.2, allow_inf=True)
    CASE.assertNotEqual(x, x + 1)
    CASE.assertRtolEqual(x[1:].half(), x[1:], auto_trans_dtype=True)
    with pytest.raises(AssertionError, match=r"dtypes differ.* : why"):
        CASE.assertEqual(x[1:], x[1:].half(), "why", exact_dtype=True)
    with pytest.raises(AssertionError):
        CASE.assertNotEqual(x, x)


def test_tensors_on_both_devices():
    host, device = common_utils.create_common_tensor([np.float16, 2, (3, 4)], 1, 2)
    assert (host.dtype, device.device.type) == (torch.half, "npu")
    assert torch.equal(host, device.cpu())
    assert 1 <= host.min() <= host.max() <= 2
    host, _ = common_utils.create_dtype_tensor((99,), torch.int64, no_zero=True)
    assert host.dtype == torch.int32
    assert host.all()


def test_decorators():
    seen = []

    @decorator.instantiate_tests
    class Sample(testcase.TestCase):
        @decorator.Dtypes(torch.half, torch.float)
        @decorator.Formats(2)
        def test_cases(self, device, dtype, npu_format):
            seen.append((device, dtype, npu_format))

        @common_utils.SupportedDevices(["Ascend910B"])
        @common_utils.SkipIfNotGteCANNVersion("8.3.RC1")
        @common_distributed.skipIfUnsupportMultiNPU(2)
        def test_runs(self):
            seen.append("ran")

        @common_utils.SupportedDevices(["Ascend310P"])
        def test_other_chip(self):
            self.fail()

        @common_distributed.skipIfUnsupportMultiNPU(17)
        def test_more_devices(self):
            self.fail()

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Sample).run(result)
    assert (result.wasSuccessful(), len(result.skipped)) == (True, 2)
    assert seen == [("npu", torch.half, 2), ("npu", torch.float, 2), "ran"]
