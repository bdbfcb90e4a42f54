"""Each kind of model gives the tokens that transformers gives on the CPU."""

import pytest
import torch
from PIL import Image

from tests.serving.engine import EAGER, GRAPHS, greedy_tokens, prompts_for, serve
from tests.serving.tiny_models import (
    SETTINGS,
    VOCABULARY,
    save_language_model,
    save_vision_language_model,
)

each_mode = pytest.mark.parametrize("mode", [EAGER, GRAPHS], ids=["eager", "graphs"])


@each_mode
@pytest.mark.parametrize("kind", SETTINGS)
def test_language_model(kind, mode, tmp_path):
    reference = save_language_model(kind, tmp_path / "model")
    prompts = prompts_for(reference, 5, 140, 17)
    results = serve(tmp_path / "model", [prompts], tmp_path, **mode)
    assert results["tokens"] == [[greedy_tokens(reference, prompt) for prompt in prompts]]


@each_mode
def test_vision_language_model(mode, tmp_path):
    reference, processor = save_vision_language_model(tmp_path / "model")
    picture = Image.radial_gradient("L").convert("RGB")
    picture.save(tmp_path / "picture.png")
    start, image, end = range(VOCABULARY - 4, VOCABULARY - 1)
    options = {"image": tmp_path / "picture.png", "limit_mm_per_prompt": {"image": 1, "video": 0}}
    results = serve(
        tmp_path / "model", [[[7, start, image, end, 8, 9]]], tmp_path, **mode, **options
    )
    pixels = processor.image_processor(picture, return_tensors="pt")
    prompt = [7, start, *[image] * (len(pixels["pixel_values"]) // 4), end, 8, 9]
    kinds = (torch.tensor([prompt]) == image).int()
    assert results["tokens"] == [
        [greedy_tokens(reference, prompt, mm_token_type_ids=kinds, **pixels)]
    ]
