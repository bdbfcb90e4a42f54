"""A UNet and a Flux transformer from diffusers, with NPU attention switched on."""

import diffusers
import pytest
import torch

from tests.clients.jobs import relative_error, run
from tests.clients.observe import ATTENTION, assert_ran, observe


def unet():
    model = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=4,
    )
    return model, {
        "sample": torch.randn(2, 4, 16, 16),
        "timestep": torch.tensor([10, 500]),
        "encoder_hidden_states": torch.randn(2, 7, 32),
    }


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )
    return model, {
        "hidden_states": torch.randn(2, 16, 8),
        "encoder_hidden_states": torch.randn(2, 7, 32),
        "pooled_projections": torch.randn(2, 32),
        # The model multiplies these by 1000, and bf16 holds the products exactly.
        "timestep": torch.tensor([0.25, 0.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0)),
        "txt_ids": torch.zeros(7, 3),
    }


MODELS = {"unet": unet, "flux": flux}


def step(name, device, dtype):
    """The output, and all the gradients as one vector."""
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    model.to(device, dtype)
    if device == "npu" and name == "unet":
        model.enable_npu_flash_attention()
    elif device == "npu":
        model.set_attention_backend("_native_npu")
    inputs = {k: v.to(device, dtype if v.is_floating_point() else None) for k, v in inputs.items()}
    output = model(**inputs).sample
    output.backward(torch.randn(output.shape).to(output))
    return output.detach(), torch.cat([p.grad.flatten() for p in model.parameters()])


def save_references(path):
    assert not diffusers.utils.is_torch_npu_available()
    torch.save({name: step(name, "cpu", torch.float32) for name in MODELS}, path)


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """From a process without the plugin: with it, diffusers fuses on the CPU too."""
    path = tmp_path_factory.mktemp("diffusers") / "references.pt"
    code = (
        "import sys; sys.modules['torch_npu'] = None;"
        "from tests.clients import test_diffusers; test_diffusers.save_references(sys.argv[1])"
    )
    run("-c", code, path)
    return torch.load(path)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 0.005), (torch.bfloat16, 0.04)], ids=["fp16", "bf16"]
)
@pytest.mark.parametrize(("name", "operators"), [("unet", {"npu_geglu"}), ("flux", set())])
def test_output_and_gradients_match_the_cpu(references, name, operators, dtype, tolerance):
    with observe() as seen:
        results = step(name, "npu", dtype)
    assert_ran(seen, ATTENTION | operators)
    for actual, expected in zip(results, references[name], strict=True):
        assert relative_error(actual, expected) < tolerance
