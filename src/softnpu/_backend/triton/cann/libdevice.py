"""The mathematical functions, under libdevice's names. csrc/triton/elementwise.cpp has them."""

from collections.abc import Sequence
from typing import Any

from triton.language import core

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 "
    "floor fma hypot log log10 log1p log2 pow rint round rsqrt sin sinh sqrt tan tanh trunc"
)
_OTHER_NAME = {
    "abs": "absf",
    "div_rn": "divf",
    "fast_dividef": "divf",
    "fast_expf": "exp",
    "fast_logf": "log",
    "fast_powf": "pow",
    "fmod": "remf",
    "nearbyint": "rint",
    "sqrt_rn": "sqrt",
}
_TESTS = {it: it for it in ("isnan", "isinf", "isfinited", "signbit")} | {"finitef": "isfinited"}


def call_library(symbol: str, operands: Sequence[Any], dtype: Any, semantic: Any) -> Any:
    """One of the machine's operations, on operands of one shape."""
    kind = operands[0].type.with_element_ty(dtype) if operands[0].type.is_block() else dtype
    handles, builder = [operand.handle for operand in operands], semantic.builder
    result = builder.create_extern_elementwise("", "", symbol, handles, kind.to_ir(builder), True)
    return core.tensor(result, kind)


def _function(name: str, symbol: str) -> Any:
    count = (
        3
        if symbol == "fma"
        else 1 + (symbol in ("atan2", "copysign", "hypot", "pow", "divf", "remf"))
    )

    def function(*arguments: Any, _semantic: Any = None) -> Any:
        if len(arguments) != count:
            raise TypeError(f"libdevice.{name} takes {count} arguments, but got {len(arguments)}")
        operands = [_semantic.to_tensor(argument) for argument in arguments]
        widest = operands[0]
        for operand in operands:
            widest, _ = _semantic.binary_op_type_checking_impl(widest, operand)
        if not widest.dtype.is_floating():
            raise TypeError(f"libdevice.{name} takes floating numbers, but got {widest.dtype}")
        alike = [_semantic.broadcast_impl_value(it, widest)[0] for it in operands]
        cast = [_semantic.cast(operand, widest.dtype) for operand in alike]
        return call_library(symbol, cast, core.int1 if name in _TESTS else widest.dtype, _semantic)

    function.__name__ = function.__qualname__ = name
    return core.builtin(function)


for _name, _symbol in ({it: it for it in _SAME_NAME.split()} | _OTHER_NAME | _TESTS).items():
    globals()[_name] = _function(_name, _symbol)
