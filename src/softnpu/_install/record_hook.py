"""Lets importlib.metadata ask `record` about torch-npu.

softnpu.pth imports this as Python starts, so it imports nothing that takes time.
"""

import sys


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        return None

    def find_distributions(self, context: object = None) -> list[object]:
        name = getattr(context, "name", None) or ""
        if name.lower().replace("-", "_") != "torch_npu":
            return []
        from softnpu._install import record

        return [*record.presented(getattr(context, "path", sys.path))]


sys.meta_path.insert(0, _Finder())
