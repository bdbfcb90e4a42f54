"""Turns one test method into one for each dtype and format."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Test = TypeVar("_Test", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)


class _Axis:
    # The test's parameter has this word in its name.
    word: str

    def __init__(self, *values: object) -> None:
        if not values:
            raise RuntimeError(f"{type(self).__name__} needs at least one {self.word}")
        self.values = values

    def __call__(self, test: _Test) -> _Test:
        setattr(test, f"{self.word}s", self.values)
        return test


class Dtypes(_Axis):
    """Marks a test method for `instantiate_tests` to repeat with each of these dtypes."""

    word = "dtype"

    def __init__(self, *dtypes: torch.dtype) -> None:
        super().__init__(*dtypes)
        if not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
            raise RuntimeError(f"Dtypes takes torch dtypes, but got {dtypes}")


class Formats(_Axis):
    """Marks a test method for `instantiate_tests` to repeat with each of these storage formats."""

    word = "format"


def _bind(test: Callable[..., Any], case: dict[str, object]) -> Callable[[Any], Any]:
    parameters = list(inspect.signature(test).parameters)
    arguments: dict[str, object] = {"device": "npu"} if "device" in parameters else {}
    for word, value in case.items():
        names = [name for name in parameters if word in name]
        if len(names) != 1:
            raise RuntimeError(f"{test.__name__} needs exactly one parameter named like '{word}'")
        arguments[names[0]] = value
    return functools.wraps(test)(lambda self: test(self, **arguments))


def instantiate_tests(cls: _Class) -> _Class:
    """Replace each method marked with Dtypes or Formats by `name_<dtype>_<format>` methods."""
    for name, test in list(vars(cls).items()):
        words = [axis.word for axis in (Dtypes, Formats) if hasattr(test, f"{axis.word}s")]
        if not words:
            continue
        delattr(cls, name)
        for values in itertools.product(*(getattr(test, f"{word}s") for word in words)):
            suffix = "_".join(str(value).removeprefix("torch.") for value in values)
            setattr(cls, f"{name}_{suffix}", _bind(test, dict(zip(words, values, strict=True))))
    return cls
