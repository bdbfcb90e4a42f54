"""Programs import this to enable torch.compile on the chip. Here it is enabled already."""
