"""The part of Huawei's Python interface to its runtime that clients call, served by softnpu."""

from acl import rt

__all__ = ["rt"]
