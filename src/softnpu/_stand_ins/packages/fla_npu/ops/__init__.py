"""The kernels, by the language that they are written in on the chip."""
