"""The entry point that vLLM calls in each of its processes, before it loads a model."""

import importlib.util


def look_for_compiled_operators() -> None:
    """Have vllm-ascend find out now that it was built without its own operators.

    It remembers the answer. Left alone, release 0.27 first asks while Dynamo traces a model, and
    Dynamo cannot trace an import that fails.
    """
    if importlib.util.find_spec("vllm_ascend") is not None:
        importlib.import_module("vllm_ascend.utils").enable_custom_op()
