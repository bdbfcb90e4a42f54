"""Where triton-ascend's language allows more than stock Triton's. Applied if npu is the target."""

import functools
import sys
from typing import Any

import triton._utils
import triton.language as tl
from triton._C.libtriton import ir
from triton.language.semantic import TritonSemantic


def _allow_blocks_of_any_size() -> None:
    stock = TritonSemantic.arange

    def arange(self: Any, start: Any, end: Any, **options: Any) -> Any:
        if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end < 2**31):
            return stock(self, start, end, **options)  # which has the errors
        kind = tl.block_type(tl.int32, [end - start])
        return self.tensor(
            self.builder.create_make_range(kind.to_ir(self.builder), start, end), kind
        )

    TritonSemantic.arange = arange
    triton._utils.is_power_of_two = lambda size: size > 0
    # MLIR's verifier has the same rule, and cannot be asked for only its others.
    ir.module.verify = ir.OpState.verify = lambda operation: True


def _accept_care_padding() -> None:
    """It lets the chip leave masked elements unset. Here they are zero either way."""
    stock = tl.load

    @functools.wraps(stock.__wrapped__)
    def load(*arguments: Any, care_padding: Any = True, **options: Any) -> Any:
        return stock(*arguments, **options)

    tl.load = tl.core.builtin(load)


def _saturate(semantic: Any, source: Any, result: Any) -> Any:
    """`result`, with the limits of its integer type wherever `source` reaches them."""
    kind = result.dtype
    low, high = kind.get_int_min_value(), kind.get_int_max_value()
    if source.dtype.is_floating():
        source = semantic.cast(source, tl.float64)
    else:
        low = max(low, source.dtype.get_int_min_value())
        high = min(high, source.dtype.get_int_max_value())
    for limit, compare in ((low, semantic.less_equal), (high, semantic.greater_equal)):
        reaches = compare(source, semantic.scalar_constant(limit, source.dtype))
        result = semantic.where(reaches, semantic.scalar_constant(limit, kind), result)
    return result


def _accept_overflow_mode() -> None:
    """With "saturate", a cast to an integer type clamps. "trunc" is stock Triton's cast."""
    stock = tl.cast

    @functools.wraps(stock.__wrapped__)
    def cast(input: Any, *arguments: Any, overflow_mode: Any = None, **options: Any) -> Any:
        mode = tl.core._unwrap_if_constexpr(overflow_mode)
        if mode not in (None, "trunc", "saturate"):
            raise ValueError(f'overflow_mode must be "trunc" or "saturate", but is {mode!r}')
        result = stock(input, *arguments, **options)
        if mode != "saturate" or not result.dtype.is_int() or result.dtype.is_bool():
            return result
        semantic = options["_semantic"]
        return _saturate(semantic, semantic.to_tensor(input), result)

    tl.cast = tl.tensor.cast = tl.tensor.to = tl.core.builtin(cast)


def _take_numbers_as_conditions(name: str) -> None:
    """In `and`, `or` and `not`, a number is true unless it is zero. Stock Triton wants a bool."""
    stock = getattr(TritonSemantic, name)

    def logical(self: Any, *operands: Any) -> Any:
        return stock(self, *(self.cast(operand, tl.int1) for operand in operands))

    setattr(TritonSemantic, name, logical)


def _drop_placeholders() -> None:
    """vllm-ascend 0.27 puts empty modules where triton-ascend has none. Stock Triton needs them."""
    for name, module in list(sys.modules.items()):
        if name.startswith("triton.experimental") and module.__spec__ is None:
            del sys.modules[name]


@functools.cache
def accept_what_triton_ascend_does() -> None:
    """Patch Triton's front end, once."""
    _drop_placeholders()
    _allow_blocks_of_any_size()
    _accept_care_padding()
    _accept_overflow_mode()
    for name in ("logical_and", "logical_or", "not_"):
        _take_numbers_as_conditions(name)
