"""Times `npu` beside PyTorch's CPU device. Run it with `make bench`."""
