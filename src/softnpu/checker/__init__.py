"""The checker's Python half: its rules, the facts that they apply, and the reports.

Importing this package does not import torch.
"""
