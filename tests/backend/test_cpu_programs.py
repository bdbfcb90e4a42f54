"""Installing softnpu does not change a program that never names the device."""

import pytest
import torch

from tests.support import run_python, run_ranks


def test_it_can_train_fork_and_train():
    run_python("""
        import os, torch
        from torch.utils.benchmark import Timer
        from torch.utils.checkpoint import checkpoint
        torch.set_num_threads(1)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        compiled = torch.compile(model, backend="aot_eager")
        def step():
            compiled(torch.randn(2)).sum().backward()
            for reenters in (False, True):
                x = torch.randn(2, requires_grad=True)
                checkpoint(model, x, use_reentrant=reenters).sum().backward()
            optimizer.step()
            Timer().timeit(1)
        torch.manual_seed(0)
        step()
        assert not torch.npu.is_initialized()
        if os.fork() == 0:
            step()
            model.npu()(torch.ones(2).npu()).sum().backward()
            os._exit(0)
        assert os.wait()[1] == 0
    """)


def test_pinning_memory_leaves_a_forked_child_its_backward_pass():
    run_python("""
        import os, torch
        torch.set_num_threads(1)
        for batch in torch.utils.data.DataLoader(torch.ones(1, 2), pin_memory=True):
            batch.requires_grad_().sum().backward()
        if os.fork() == 0:
            batch.sum().backward()
            os._exit(0)
        assert os.wait()[1] == 0
    """)


def test_a_forked_child_can_free_pinned_memory_while_a_thread_pins():
    run_python("""
        import os, signal, threading, torch
        kept, x = [torch.ones(3).pin_memory()], torch.ones(4)
        def pin():
            while True:
                x.pin_memory()
        threading.Thread(target=pin, daemon=True).start()
        for _ in range(300):
            if os.fork() == 0:
                signal.alarm(20)
                kept.clear()
                os._exit(0)
            if os.wait()[1]:
                os._exit(1)
        os._exit(0)
    """)


def test_with_no_devices_the_accelerator_is_what_it_is_without_softnpu():
    source = """
        import torch
        accelerator = torch.accelerator
        print(accelerator.current_accelerator(), accelerator.device_count())
        print(accelerator.is_available(), torch.get_device_module().__name__)
        """
    without = run_python(source, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert run_python(source, SOFTNPU_DEVICES="0").stdout == without.stdout


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="this build names CUDA without a GPU")
def test_with_no_devices_pytorch_sees_no_accelerator():
    run_ranks(
        """
        from torch.distributed.fsdp import fully_shard
        from torch.nn.attention.flex_attention import create_block_mask

        assert torch.accelerator.current_accelerator() is None and not torch.npu.is_available()
        assert torch.get_device_module() is torch.cpu
        if "cuda" not in create_block_mask.__defaults__:  # as it is in an older torch
            assert create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 128, 128).kv_indices.is_cpu
        torch.nn.DataParallel(torch.nn.Linear(2, 2))(torch.ones(4, 2))
        with torch.random.fork_rng():
            list(torch.utils.data.DataLoader(range(2)))
        start(None)
        assert dist.get_backend_config() == "cpu:gloo"
        fully_shard(torch.nn.Linear(4, 4))(torch.ones(2, 4)).sum().backward()
        dist.barrier(device_ids=[0])
        """,
        SOFTNPU_DEVICES="0",
    )
