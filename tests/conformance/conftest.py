import pytest


@pytest.fixture(autouse=True)
def _without_stack_traces(monkeypatch):
    """These would take most of the time, and serve only PyTorch's own messages."""
    # OpInfo looks through the stack for a test of PyTorch's.
    monkeypatch.setattr("inspect.stack", lambda *_: [])
    # Each manual_seed stores the stack for every accelerator that is not initialized.
    monkeypatch.setattr("traceback.format_stack", lambda *_, **__: [])
