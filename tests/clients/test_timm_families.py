"""The smallest model of twenty of timm's families, eager and compiled."""

import copy

import pytest
import torch

from tests.clients.jobs import APART, relative_error

# Each with the arguments that make it shallow.
MODELS = {
    "resnet10t": {},
    "resnest14d": {},
    "regnety_002": {},
    "convnext_atto": {"depths": (1, 1, 1, 1)},
    "test_efficientnet": {},
    "mobilenetv3_small_050": {},
    "test_nfnet": {},
    "test_byobnet": {},
    "densenet121": {"block_config": (2, 2, 2, 2)},
    "ese_vovnet19b_slim_dw": {},
    "vit_tiny_patch16_224": {"depth": 2, "img_size": 64},
    "swin_tiny_patch4_window7_224": {
        "depths": (2, 2),
        "num_heads": (3, 6),
        "img_size": 64,
        "window_size": 4,
    },
    "beit_base_patch16_224": {"depth": 1, "embed_dim": 96, "img_size": 64},
    "eva02_tiny_patch14_224": {"depth": 2, "img_size": 64, "patch_size": 16},
    "xcit_nano_12_p16_224": {"depth": 1, "cls_attn_layers": 1},
    "pvt_v2_b0": {"depths": (1, 1, 1, 1)},
    "poolformer_s12": {},
    "mixer_s32_224": {"img_size": 64},
    "edgenext_xx_small": {},
    "mobilevit_xxs": {},
}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture
def model(name, monkeypatch):
    monkeypatch.syspath_prepend(APART)
    import timm

    torch.compiler.reset()
    model = timm.create_model(name, num_classes=10, **MODELS[name])
    with torch.no_grad():  # so that no branch starts switched off
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def infer(model, images):
    with torch.no_grad():
        return model.eval()(images)


def train(model, images):
    """The logits, and all gradients as one vector."""
    logits = model.train()(images)
    torch.nn.functional.cross_entropy(
        logits, torch.arange(len(images), device=images.device)
    ).backward()
    return logits, torch.cat([it.grad.flatten() for it in model.parameters()])


def assert_as_accurate_as_the_cpu(step, model, prepare=lambda model: model):
    images = torch.randn(4, 3, 64, 64)
    exact, on_cpu, on_npu = (
        torch.utils._pytree.tree_leaves(
            step(wrap(copy.deepcopy(model).to(*place)), images.to(*place))
        )
        for wrap, place in [
            (lambda it: it, ("cpu", torch.float64)),
            (lambda it: it, ("cpu", torch.float32)),
            (prepare, ("npu", torch.float32)),
        ]
    )
    # A ReLU or a maximum that rounding tips over moves the gradient by far more than the rounding.
    for actual, cpu_s, reference, slack in zip(on_npu, on_cpu, exact, (1e-5, 2e-3), strict=False):
        assert actual.is_npu
        assert relative_error(actual, reference) < 3 * relative_error(cpu_s, reference) + slack


@each_model
@pytest.mark.parametrize("step", [infer, train])
def test_eager(model, step):
    assert_as_accurate_as_the_cpu(step, model)


@each_model
def test_compiled_inference(model):
    assert_as_accurate_as_the_cpu(infer, model, torch.compile)


# Each takes a minute to compile.
@pytest.mark.parametrize(
    "name", ["resnet10t", "convnext_atto", "test_efficientnet", "vit_tiny_patch16_224"]
)
def test_compiled_training(model):
    assert_as_accurate_as_the_cpu(train, model, torch.compile)
