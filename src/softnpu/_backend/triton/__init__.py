"""A backend for stock Triton. Its front end makes the IR, which csrc/triton/ then interprets.

Triton imports `compiler` and `driver` in every program, so those two import little.
"""
