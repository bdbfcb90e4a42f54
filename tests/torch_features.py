"""What the tests use that an older torch lacks, or has under another name."""

from typing import NamedTuple

import pytest
import torch.distributed as dist

from softnpu._backend.compat import SERIES

all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Feature(NamedTuple):
    since: tuple[int, int]
    name: str

    @property
    def is_there(self):
        return self.since <= SERIES

    @property
    def needed(self):
        """The mark for a test of it."""
        major, minor = self.since
        return pytest.mark.skipif(not self.is_there, reason=f"torch {major}.{minor}: {self.name}")


SPLIT_GROUP = Feature((2, 12), "split_group for other devices than CUDA")
