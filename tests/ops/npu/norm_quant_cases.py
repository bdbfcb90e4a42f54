import torch

from tests.ops.npu.gated_cases import swiglu
from tests.ops.npu.norm_cases import BAD_SUM, add_rms_norm, cut, fp32, samples
from tests.ops.npu.quant_formulas import group_of_each_row, per_token, saturated
from tests.ops.npu.table import Operator, floats, int32


def add_rms_norm_quant_samples(dtype):
    for index, sample in enumerate(samples(["x1", "x2"], ["gamma"], dtype, div_mode=False)):
        shape = sample["gamma"].shape
        scales = (torch.rand(2, *shape) / 20 + 0.01).to(dtype if index % 2 else torch.float32)
        zeros = torch.randint(-9, 9, (2, *shape)).to(dtype if index % 2 else torch.int32)
        yield sample | {"scales1": scales[0].clone(), "zero_points1": zeros[0].clone()}
        if index == 1:
            second = {"scales2": scales[1].clone(), "zero_points2": zeros[1].clone()}
            first = {"scales1": torch.tensor([0.03]), "zero_points1": None}
            yield sample | first | second | {"beta": floats(*shape, dtype=dtype), "epsilon": 0.1}


def add_rms_norm_quant(
    scales1, zero_points1, beta=0, scales2=None, zero_points2=None, div_mode=True, **norm
):
    y, _, total = add_rms_norm(**norm)

    def branch(scales, zero_points):
        if scales is None:
            return saturated(torch.zeros_like(y))
        scaled = (y + beta) / scales if div_mode else (y + beta) * scales
        return saturated(scaled + (0 if zero_points is None else zero_points))

    return branch(scales1, zero_points1), branch(scales2, zero_points2), total


def dynamic_quant_samples(dtype):
    def draw(shape, *parameters):
        inputs = {name: floats(*shape, dtype=dtype) for name in ("x1", "x2")}
        return inputs | {name: floats(shape[-1], dtype=dtype) for name in ("gamma", *parameters)}

    yield draw((3, 37))
    yield draw((2, 3, 19), "smooth_scale1", "smooth_scale2", "beta") | {"epsilon": 0.1}
    yield draw((2, 9), "smooth_scale2") | {"output_mask": [False, True]}
    yield draw((2, 9), "smooth_scale1") | {"output_mask": [True, True]}
    yield draw((3, 16), "smooth_scale1") | {"y_dtype": torch.quint4x2}
    yield draw((0, 8))


def dynamic_quant(
    smooth_scale1=None, smooth_scale2=None, beta=0, output_mask=None, y_dtype=None, **norm
):
    y, _, total = add_rms_norm(**norm)
    bits, stored = (4, torch.int32) if y_dtype == torch.quint4x2 else (8, torch.int8)
    mask = output_mask or [True, smooth_scale2 is not None]
    (y1, scale1), (y2, scale2) = (
        per_token((y + beta) * (1 if smoothing is None else smoothing), bits)
        if wanted
        else (torch.empty(0, dtype=stored), fp32(y.new_empty(0)))
        for wanted, smoothing in zip(mask, (smooth_scale1, smooth_scale2), strict=True)
    )
    return y1, y2, total, scale1, scale2


def swiglu_quant_samples(dtype):
    def tables(*shape):
        return {"smooth_scales": 30 * torch.randn(shape), "offsets": 5 * torch.randn(shape)}

    x = {"x": floats(7, 38, dtype=dtype)}
    ends, counts = int32([2, 2, 7]), int32([3, 0, 2])
    yield x | {"smooth_scales": torch.randn(3, 19), "group_index": ends, "quant_mode": 1}
    yield x | tables(3, 19) | {"group_index": ends, "activate_left": True}
    yield x | tables(3) | {"group_index": counts, "group_list_type": 1}
    yield x | tables(1, 19)
    yield x | tables(19)
    yield {"x": floats(2, 3, 12, dtype=dtype), "quant_mode": 1, "dst_type": torch.quint4x2}
    yield {"x": floats(3, 12, dtype=dtype), "dst_type": torch.quint4x2} | tables(1)
    yield {"x": floats(0, 8, dtype=dtype), "quant_mode": 1}


def swiglu_quant(
    x,
    group_index=None,
    activate_left=False,
    quant_mode=0,
    group_list_type=0,
    dst_type=None,
    **tables,
):
    left, right = x.chunk(2, -1)
    y = swiglu(x if activate_left else torch.cat([right, left], -1))

    def table_for_rows(name, neutral):
        if name not in tables or group_index is None:
            return tables.get(name, neutral)
        groups = group_of_each_row(group_index, len(y), cumulative=group_list_type == 0)
        choices = [*tables[name], y.new_tensor(neutral)]
        return torch.stack([choices[group].expand(y.size(1)) for group in groups])

    y = y * table_for_rows("smooth_scales", 1)
    if quant_mode == 1:
        scale = (7 if dst_type == torch.quint4x2 else 127) / y.abs().amax(-1)
        y = y * scale[..., None]
    else:
        scale = y.new_zeros(y.shape[:-1])
        y = y + table_for_rows("offsets", 0)
    if dst_type != torch.quint4x2:
        return saturated(y), fp32(scale)
    digits = y.round().clamp(-8, 7).long() % 16
    return (digits[..., ::2] + 16 * digits[..., 1::2]).to(torch.uint8).view(torch.int8), fp32(scale)


OPERATORS = [
    Operator(
        "npu_add_rms_norm_quant",
        add_rms_norm_quant_samples,
        add_rms_norm_quant,
        bad=[
            *BAD_SUM,
            (cut("scales1"), "scales1 must have shape"),
            (cut("zero_points1"), "zero_points1 must have shape"),
            ({"zero_points2": torch.zeros(37)}, "zero_points2"),
            ({"dst_type": torch.float8_e5m2}, "dst_type"),
        ],
        refused={"axis": 0},
    ),
    Operator(
        "npu_add_rms_norm_dynamic_quant",
        dynamic_quant_samples,
        dynamic_quant,
        bad=[
            *BAD_SUM,
            ({"output_mask": [False, False]}, "output_mask must be two flags"),
            ({"smooth_scale1": torch.ones(5)}, "smooth_scale1 must have shape"),
            ({"smooth_scale2": torch.ones(37)}, "smooth_scale2"),
            ({"y_dtype": torch.quint4x2}, "int4"),
        ],
    ),
    Operator(
        "npu_swiglu_quant",
        swiglu_quant_samples,
        swiglu_quant,
        bad=[
            (cut("x"), "x must have an even last size"),
            (cut("smooth_scales"), "smooth_scales must have shape"),
            ({"group_index": int32([2, 1, 7])}, "group_index"),
            ({"group_index": int32([2, 2, 8])}, "group_index"),
            ({"quant_mode": 2}, "quant_mode must be between"),
            ({"dst_type": torch.quint4x2}, "multiple of 4"),
        ],
        hints={"offsets": torch.ones(3, 19)},
    ),
]
