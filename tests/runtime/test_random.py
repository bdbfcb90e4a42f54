import pytest
import torch

DRAWS = [
    lambda: torch.randn(50, device="npu"),
    lambda: torch.randperm(50, device="npu"),
    lambda: torch.ones(50, device="npu").multinomial(9),
    lambda: torch.nn.functional.dropout(torch.ones(50, device="npu")),
    lambda: torch.nn.functional.rrelu(-torch.ones(50, device="npu"), training=True),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_draws_follow_the_device_s_state_and_leave_the_host_s(draw):
    host_state = torch.get_rng_state()
    first = draw()
    state = torch.npu.get_rng_state()
    second = draw()
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.npu.set_rng_state(state)
    assert torch.equal(draw(), second)
    torch.manual_seed(0)
    assert torch.equal(draw(), first)


def test_each_device_has_its_own_generator():
    torch.npu.manual_seed(5)
    assert torch.npu.initial_seed() == 5
    before = torch.npu.get_rng_state_all()
    torch.rand(3, device="npu:1")
    unchanged = list(map(torch.equal, before, torch.npu.get_rng_state_all()))
    assert unchanged == [True, False]


def test_explicit_generator():
    generator = torch.Generator("npu").manual_seed(3)
    state = torch.npu.get_rng_state()
    values = torch.rand(4, device="npu", generator=generator)
    assert torch.equal(values.cpu(), torch.rand(4, generator=torch.Generator().manual_seed(3)))
    assert torch.equal(torch.npu.get_rng_state(), state)
    assert generator.get_state().view(torch.int64).tolist() == [3, 4]
    with pytest.raises(RuntimeError, match="'npu' device type for generator but found 'cpu'"):
        torch.rand(4, device="npu", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="has 16 bytes"):
        generator.set_state(torch.get_rng_state())


def test_successive_draws_are_uniform_and_uncorrelated():
    draws = torch.stack([torch.rand(1000, device="npu") for _ in range(1000)]).cpu()
    assert abs(draws.mean() - 1 / 2) < 2e-3
    assert abs(draws.var() - 1 / 12) < 1e-3
    assert abs(((draws[1:] - 0.5) * (draws[:-1] - 0.5)).mean()) < 5e-4
