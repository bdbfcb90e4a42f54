"""The checker's Python half: the chip's facts, the wording of findings and the reports.

Importing this package does not import torch.
"""
