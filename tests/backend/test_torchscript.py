"""Traced models, saved and loaded again."""

import io

import pytest
import torch
from torch import nn


class Step(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x[:, [0, 2, 3]])[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.GRUCell, nn.LSTMCell, nn.RNNCell])
def test_a_trace_follows_new_input(layer):
    model, file = Step(layer(3, 5)), io.BytesIO()
    x = torch.randn(2, 4)
    expected = model(x)
    torch.jit.save(torch.jit.trace(model.npu(), torch.zeros(2, 4).npu()), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(loaded(x.npu()).cpu(), expected)
