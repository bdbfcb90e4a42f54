"""The device in a forked child."""

import pytest

from tests.checker.programs import marked, places, write

FORK = """
      import multiprocessing
      def child():
          torch.ones(2, device="npu")  # here
      if __name__ == "__main__":
    -     torch.npu.get_soc_version()  # there
    +     torch.npu.{query}()
    -     process = multiprocessing.get_context("fork").Process(target=child)
    +     process = multiprocessing.get_context("{method}").Process(target=child)
          process.start()
          process.join()
    """


def test_the_device_in_a_forked_child(check, tmp_path):
    file = write(tmp_path, FORK)
    status, _, report = check(file)
    assert (status, places(report)) == (1, [("fork", *marked(file, "here"), 1)])
    assert [it["line"] for it in report["findings"][0]["related"]] == marked(file, "there")


@pytest.mark.parametrize(
    ("query", "method"), [("device_count", "fork"), ("get_soc_version", "spawn")]
)
def test_the_fixed_forks(check, tmp_path, query, method):
    status, _, report = check(write(tmp_path, FORK.format(query=query, method=method), fixed=True))
    assert (status, report["findings"], report["peak_memory_bytes"]) == (0, [], 512)
