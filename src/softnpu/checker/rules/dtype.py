"""An operator and dtype that the chip is known to refuse, or bf16 on a chip without it.

Why: The chip has kernels for fewer dtypes than the CPU has, and raises an error for the others.

Fix: Cast to a dtype that the operator takes, or do that step on the CPU. Choose bfloat16 only if
`torch.npu.is_bf16_supported()`.
"""

from softnpu.checker.calls import Call
from softnpu.checker.facts import limits
from softnpu.checker.rule import Problem, Rule

RULE = Rule("dtype", "error", __doc__)
limits.add_checks_to(RULE)

_MOVES = {"aten::copy_", "aten::_to_copy", "aten::clone", "aten::_local_scalar_dense"}


def _computes_in_bfloat16(call: Call) -> bool:
    dtypes = {tensor.dtype for tensor in call.arguments.npu_tensors}
    wanted = call.arguments.get("dtype")
    if call.operator in _MOVES:
        # Bytes can be moved, and a transfer casts on the host.
        stays = dtypes and call.arguments.get("device") != "cpu"
        dtypes |= {wanted} if stays and wanted else set()
        return "bfloat16" in dtypes and len(dtypes) > 1
    return "bfloat16" in dtypes or wanted == "bfloat16"


@RULE.checks()
def _bfloat16(call: Call) -> Problem | None:
    if call.chip.family.has_bfloat16 or not call.is_kernel or not _computes_in_bfloat16(call):
        return None
    return Problem(
        f"{call.operator}: the {call.chip.name} has no bfloat16",
        fix="use float16 unless torch.npu.is_bf16_supported()",
        source="Ascend/pytorch torch_npu/csrc/core/npu/NpuVariables.cpp; hiyouga/LlamaFactory#7522",
        topic="bfloat16",
        is_per_line=False,
        hides_others=True,
    )
