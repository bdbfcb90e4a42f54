"""Helpers for tests that are written against torch_npu."""
