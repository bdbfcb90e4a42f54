"""A check can read only what it has declared, since its verdict is kept for other calls."""

import pytest

from softnpu.checker.calls import Arguments, Reads, Tensor, TensorType

GIVEN = {"self": Tensor(shape=(2, 3), dtype="int8"), "dim": 1, "out": None, "dtype": "bool"}


def test_what_is_not_declared_is_withheld():
    arguments = Arguments(GIVEN, Reads())
    assert arguments["self"] == arguments.first == TensorType(dtype="int8")
    assert arguments.npu_tensors == (TensorType(dtype="int8"),)
    assert (arguments["out"], arguments["dtype"], arguments.get("absent")) == (None, "bool", None)
    with pytest.raises(RuntimeError, match="'dim', so `values` must name it"):
        arguments.get("dim")


@pytest.mark.parametrize(("values", "shapes"), [({"dim"}, {"self"}), ((), {"*"})])
def test_what_is_declared_is_given(values, shapes):
    assert dict(Arguments(GIVEN, Reads(frozenset(values), frozenset(shapes)))) == GIVEN
