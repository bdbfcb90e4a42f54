"""Where upstream would run an operator: on the chip, or on the host.

torch is imported late, because its import may start a check, which imports the rules.
"""

import functools

from softnpu.checker.facts.tables import rows

# PyTorch calls these for us alone. On the chip, upstream's own kernels come first.
_OUR_ROUTES = ("_overrideable", "_for_cpu")


def _full_name(operator: str, overload: str) -> str:
    return f"{operator}.{overload}" if overload else operator


@functools.cache
def _device_kernels(series: str) -> frozenset[str]:
    return frozenset(
        f"aten::{row['overload']}"
        for row in rows("device_kernels.tsv")
        if series not in (row["lacking_for"] or "").split()
    )


def has_device_kernel(operator: str, overload: str) -> bool:
    """Whether upstream's release for the torch in use has a kernel for this ATen overload."""
    from softnpu._backend.compat import SERIES

    return _full_name(operator, overload) in _device_kernels("{}.{}".format(*SERIES))


def _out_variant(operator: str, overload: str) -> str | None:
    import torch

    def inputs(schema: torch.FunctionSchema) -> list[tuple[str, str]]:
        return [(it.name, str(it.type)) for it in schema.arguments if not it.is_out]

    wanted = inputs(torch._C._get_schema(operator, overload))
    for schema in torch._C._jit_get_schemas_for_operator(operator.removesuffix("_")):
        if any(it.is_out for it in schema.arguments) and inputs(schema) == wanted:
            return str(schema.overload_name)
    return None


def host_kernel(operator: str, overload: str) -> str | None:
    """The overload that upstream would hand to the CPU for this one, if any."""
    import torch

    full_name = _full_name(operator, overload)
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
    if not operator.startswith("aten::") and (has("PrivateUse1") or has("AutogradPrivateUse1")):
        return None
    if has_device_kernel(operator, overload) or any(route in operator for route in _OUR_ROUTES):
        return None
    if has("CompositeImplicitAutograd"):
        return None
    if not (has("CompositeExplicitAutograd") or has("CompositeExplicitAutogradNonFunctional")):
        return full_name if has("CPU") else None
    # The chip gets it from the kernel of its `out=` form. Where softnpu does too, that call shows.
    variant = _out_variant(operator, overload) if has("PrivateUse1") else None
    if variant is None or variant == overload:
        return None
    return host_kernel(operator.removesuffix("_"), variant)
