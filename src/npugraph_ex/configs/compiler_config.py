"""The configuration, under the path and names by which clients import it."""

from collections.abc import Mapping
from typing import Any

from softnpu._backend.graph_mode.options import Options as CompilerConfig


def _process_kwargs_options(config: CompilerConfig, kwargs: Mapping[str, Any]) -> None:
    config.update(kwargs.get("options") or {})
