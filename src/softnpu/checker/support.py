"""Applies the facts to an operator, and to a call of it."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from softnpu.checker import facts

# PyTorch calls these for us alone. On the chip, upstream's own kernels come first.
_OUR_ROUTES = ("_overrideable", "_for_cpu")
_MOVES = {"aten::copy_", "aten::_to_copy", "aten::clone", "aten::_local_scalar_dense"}


@dataclass(frozen=True)
class Support:
    """As in csrc/check/frontend.h."""

    has_kernel: bool
    falls_back: bool
    has_facts: bool
    reads_shapes: bool
    arguments: list[str]


@dataclass(frozen=True)
class Verdict:
    """A finding without its place."""

    rule: str
    summary: str
    mend: str
    source: str
    topic: str
    is_per_line: bool = True  # otherwise one cause is behind all the lines that it shows at


def _full_name(name: str, overload: str) -> str:
    return f"{name}.{overload}" if overload else name


def _out_variant(name: str, overload: str) -> str | None:
    def inputs(schema: torch.FunctionSchema) -> list[tuple[str, str]]:
        return [(it.name, str(it.type)) for it in schema.arguments if not it.is_out]

    wanted = inputs(torch._C._get_schema(name, overload))
    for schema in torch._C._jit_get_schemas_for_operator(name.removesuffix("_")):
        if any(it.is_out for it in schema.arguments) and inputs(schema) == wanted:
            return str(schema.overload_name)
    return None


def host_kernel(name: str, overload: str) -> str | None:
    """The overload that upstream would hand to the CPU for this one, if any."""
    full_name = _full_name(name, overload)
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
    if not name.startswith("aten::") and (has("PrivateUse1") or has("AutogradPrivateUse1")):
        return None
    if full_name in facts.device_kernels() or any(route in name for route in _OUR_ROUTES):
        return None
    if has("CompositeImplicitAutograd"):
        return None
    if not (has("CompositeExplicitAutograd") or has("CompositeExplicitAutogradNonFunctional")):
        return full_name if has("CPU") else None
    # The chip gets it from the kernel of its `out=` form. Where softnpu does too, that call shows.
    variant = _out_variant(name, overload) if has("PrivateUse1") else None
    if variant is None or variant == overload:
        return None
    return host_kernel(name.removesuffix("_"), variant)


def describe(name: str, overload: str) -> Support:
    limits = facts.limits_on(name)
    return Support(
        has_kernel=_full_name(name, overload) in facts.device_kernels(),
        falls_back=host_kernel(name, overload) is not None,
        has_facts=bool(limits),
        reads_shapes=any(limit.reads_shapes() for limit in limits),
        arguments=sorted(set().union(*(limit.names() for limit in limits))),
    )


def _computes_in_bfloat16(name: str, arguments: Mapping[str, Any]) -> bool:
    dtypes = {tensor.dtype for tensor in facts.device_tensors(arguments)}
    if name in _MOVES:
        # Bytes can be moved, and a transfer casts on the host.
        stays = dtypes and arguments.get("device") != "cpu"
        dtypes |= {arguments["dtype"]} if stays and arguments.get("dtype") else set()
        return "bfloat16" in dtypes and len(dtypes) > 1
    return "bfloat16" in dtypes or arguments.get("dtype") == "bfloat16"


@dataclass(frozen=True)
class Judge:
    family: facts.Family
    chip: str

    def verdicts(
        self,
        name: str,
        overload: str,
        arguments: Mapping[str, Any],
        is_kernel: bool,
        is_outermost: bool,
    ) -> list[Verdict]:
        """Only the gravest kind, since that one decides what happens to the call."""
        return (
            list(self._refusals(name, arguments, is_kernel, is_outermost))
            or list(self._fallback(name, overload, arguments) if is_kernel else ())
            or list(self._doubt(name, arguments) if is_outermost else ())
        )

    def _refusals(
        self, name: str, arguments: Mapping[str, Any], is_kernel: bool, is_outermost: bool
    ) -> Iterator[Verdict]:
        if is_kernel and not self.family.has_bfloat16 and _computes_in_bfloat16(name, arguments):
            yield Verdict(
                "dtype",
                f"{name}: the {self.chip} has no bfloat16",
                "use float16 unless torch.npu.is_bf16_supported()",
                "Ascend/pytorch torch_npu/csrc/core/npu/NpuVariables.cpp; "
                "hiyouga/LlamaFactory#7522",
                topic="bfloat16",
                is_per_line=False,
            )
            return
        for limit in facts.Facts(self.family.name).broken_by(name, arguments, is_outermost):
            summary = f"{name}: {limit.explain(name, arguments, is_outermost)}"
            yield Verdict(limit.rule, summary, limit.mend, limit.source, limit.message)

    def _fallback(
        self, name: str, overload: str, arguments: Mapping[str, Any]
    ) -> Iterator[Verdict]:
        tensors = facts.device_tensors(arguments)
        # Other kinds of tensor have kernels of their own.
        is_plain = all(it.layout == "strided" and not it.dtype.startswith("q") for it in tensors)
        if is_plain and (kernel := host_kernel(name, overload)):
            yield Verdict(
                "host-fallback",
                f"{name} would run on the host, with copies both ways: the chip has no kernel "
                f"for {kernel}",
                "where speed matters, compute it from operators that have kernels",
                "Ascend/pytorch torch_npu/csrc/aten/VariableFallbackKernel.cpp, and the kernels "
                "that upstream registers",
                topic=name,
                is_per_line=False,
            )

    def _doubt(self, name: str, arguments: Mapping[str, Any]) -> Iterator[Verdict]:
        verified = facts.Facts(self.family.name).verified(name)
        first = next(iter(arguments.values()), None)
        if verified is None or not isinstance(first, facts.Tensor) or first.device != "npu":
            return
        if first.dtype not in verified.dtypes:
            yield Verdict(
                "unverified",
                f"{name}: Huawei lists {', '.join(verified.dtypes)}, but not {first.dtype}",
                "nothing, unless the chip does refuse it: the lists understate its support",
                f"Huawei's TorchNPU documentation of {verified.source}",
                topic=f"{name} {first.dtype}",
                is_per_line=False,
            )
