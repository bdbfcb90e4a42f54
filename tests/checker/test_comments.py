"""The comments that silence findings."""

import pytest

from tests.checker.programs import (
    assert_one_finding,
    check_file,
    check_source,
    check_with_library,
    write,
)


@pytest.mark.parametrize(
    ("statement", "is_silenced"),
    [
        ("x.double()  # softnpu: ignore[float64-cast]", True),
        ("x.double()  # noqa  # softnpu: ignore[rank, float64-cast] on purpose", True),
        ("x.double()  # softnpu: ignore", True),
        ("y = (\n    x.double()\n)  # softnpu: ignore[float64-cast]", True),
        ("x.double()  # softnpu: ignore[float64-cast:_to_copy]", True),
        ("x.double()  # softnpu: ignore[rank]", False),
        ("x.double()  # softnpu: ignore [rank]", False),
        ("x.double()  # softnpu: ignore[float64-cast", False),
        ("x.double(), '# softnpu: ignore[float64-cast]'", False),
        ("x.abs()  # softnpu: ignore[float64-cast]\nx.double()", False),
    ],
)
def test_comments(tmp_path, statement, is_silenced):
    report = check_source(tmp_path, f'x = torch.ones(4, device="npu")\n{statement}')
    assert (len(report.findings), report.to_json()["silenced"]) == (
        (0, 1) if is_silenced else (1, 0)
    )


def test_a_misspelt_comment_is_pointed_out(tmp_path):
    source = 'torch.ones(4, device="npu").double()  # softnpu: ignore[float64_cast]'
    assert "names 'float64_cast', which is no rule" in str(check_source(tmp_path, source))


def test_a_comment_silences_only_its_own_line(tmp_path):
    source = """
        x = torch.ones(4, device="npu")
        torch.fmax(x, x)  # softnpu: ignore[host-fallback]
        torch.fmax(x, x)  # here
        """
    file = write(tmp_path, source)
    assert assert_one_finding(check_file(file), file, "host-fallback").count == 1


def test_a_comment_holds_in_a_library(tmp_path):
    library = "def f(x): return x.sin()  # softnpu: ignore[rank]\n"
    report = check_with_library(tmp_path, library, "library['f'](x)")
    assert (report.findings, report.to_json()["silenced"]) == ([], 1)


@pytest.mark.parametrize(
    ("first", "second"), [("# softnpu: ignore", ""), ("", "# softnpu: ignore")]
)
def test_either_line_of_a_pair_will_do(tmp_path, first, second):
    source = f"""
        host = torch.ones(4, device="npu").to("cpu", non_blocking=True)  {first}
        host.sum()  {second}
        """
    report = check_source(tmp_path, source)
    assert (report.findings, report.to_json()["silenced"]) == ([], 1)
