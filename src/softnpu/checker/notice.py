"""How a process learns that it is being checked. This imports little, since every process asks.

A variable tells it. But tox and `env -i` clear the environment, so `softnpu check` also keeps the
variable's text open under a fixed descriptor, where its descendants can find it.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator

# What to check against, and where to report.
VARIABLE = "SOFTNPU_CHECK"
_NAME = "softnpu-check"
_DESCRIPTOR = 213  # far above those that a shell hands on, and below every usual limit


@contextlib.contextmanager
def posted(text: str) -> Iterator[None]:
    """Let this process's descendants find `text`, while the block runs."""
    import tempfile

    # Not os.memfd_create, which conda-forge's Python lacks.
    with tempfile.NamedTemporaryFile("w", prefix=_NAME) as notice:
        notice.write(text)
        notice.flush()
        descriptor = fcntl.fcntl(notice, fcntl.F_DUPFD_CLOEXEC, _DESCRIPTOR)
    try:
        yield
    finally:
        os.close(descriptor)


def posted_by_an_ancestor() -> str | None:
    """The text that the nearest process above this one has posted, if any."""
    process = os.getppid()
    with contextlib.suppress(OSError):
        # Another user's process has no say over this one.
        while process > 0 and os.stat(f"/proc/{process}").st_uid == os.geteuid():
            link = f"/proc/{process}/fd/{_DESCRIPTOR}"
            if os.path.lexists(link) and os.path.basename(os.readlink(link)).startswith(_NAME):
                with open(link) as notice:
                    return notice.read()
            with open(f"/proc/{process}/stat", "rb") as status:
                process = int(status.read().rpartition(b")")[2].split()[1])
    return None
