"""Which line is blamed, how a finding reads, and how it is silenced."""

import json
import os
import pathlib
import re
import sys

import pytest
import torch

import softnpu
from softnpu.checker.findings import SEVERITIES
from tests.checker.programs import assert_one_finding, check_file, check_source, write

TWO_WARNINGS = """
    x = torch.ones(4, device="npu")
    torch.fmax(x, x)
    x.double()
    """
PLACES = {
    "the innermost of the user's frames": """
        def inner(x):
            return F.hardshrink(x).lgamma()  # here
        class Net(torch.nn.Module):
            def forward(self, x):
                return inner(x)
        Net()(torch.ones(2, device="npu"))
        """,
    "not code that was generated": """
        fmax = eval("lambda x: torch.fmax(x, x)")
        fmax(torch.ones(2, device="npu"))  # here
        """,
    "the forward line, inside backward": """
        x = torch.rand(3, 2, device="npu", requires_grad=True)
        bags = F.embedding_bag(torch.tensor([[0, 2]]).npu(), x)  # here
        loss = bags.sum()
        loss.backward()
        """,
    "the user's own backward function": """
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)
            @staticmethod
            def backward(context, grad):
                return torch.fmax(grad, grad)  # here
        Twice.apply(torch.ones(2, device="npu", requires_grad=True)).sum().backward()
        """,
}


def rules(report):
    return [finding.rule for finding in report.findings]


@pytest.mark.parametrize("name", PLACES)
def test_the_line(tmp_path, name):
    file = write(tmp_path, PLACES[name])
    assert_one_finding(check_file(file), file, "host-fallback")


def test_a_library_s_line_is_shown_beside_the_user_s(tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    library = """
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)
            backward = staticmethod(lambda context, grad: torch.fmax(grad, grad))
        """
    library = write(packages, library, name="some_library.py")
    monkeypatch.syspath_prepend(packages)
    source = """
        import some_library
        y = some_library.Twice.apply(torch.ones(2, device="npu", requires_grad=True))  # here
        y.sum().backward()
        """
    file = write(tmp_path, source)
    finding = assert_one_finding(check_file(file), file, "host-fallback")
    del sys.modules["some_library"]
    assert (finding.library.file, finding.library.number) == (str(library), 6)


def test_the_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = check_source(tmp_path, 'for _ in range(3): torch.ones(4, device="npu").double()')
    assert str(report).startswith(
        "program.py:3: warning[float64-cast]: this cast to float64 gives float32 on the chip "
        "(3 times)\n"
        '     3 | for _ in range(3): torch.ones(4, device="npu").double()\n'
        "   mend: compute in float32, or move the tensor to the CPU before the cast\n"
        " source: Ascend/pytorch torch_npu/csrc/aten/common/ToKernelNpu.cpp\n\n"
        "softnpu: 0 errors, 1 warning for the Ascend910B3\n"
        "Peak memory of npu:0: "
    )
    assert re.sub(r"\x1b\[[\d;]*m", "", report.to_text(colour=True)) == str(report)
    assert "\x1b" in report.to_text(colour=True)


def test_the_json_keeps_the_fields_of_format_1(tmp_path):
    stored = json.loads(json.dumps(check_source(tmp_path, TWO_WARNINGS).to_json()))
    assert stored["format_version"] == 1
    assert stored["peak_memory_bytes"] == max(stored["peak_memory_bytes_by_device"].values())
    assert stored.keys() >= {"chip", "notes", "silenced", "memory_bytes"}
    first = stored["findings"][0]
    assert {name: first.pop(name) for name in ("rule", "severity", "operator", "file", "line")} == {
        "rule": "host-fallback",
        "severity": "warning",
        "operator": "aten::fmax",
        "file": str(tmp_path / "program.py"),
        "line": 5,
    }
    assert first.keys() >= {"count", "message", "source", "mend", "related"}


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


@pytest.mark.parametrize(
    ("setting", "left"),
    [
        ('ignore = ["float64-cast"]', ["host-fallback"]),
        ('ignore = ["host-fallback:fmax"]', ["float64-cast"]),
        ('ignore = ["host-fallback:aten::fmin"]', ["host-fallback", "float64-cast"]),
        ('per-file-ignores = {"src/*" = ["host-fallback", "float64-cast"]}', []),
        ('per-file-ignores = {"./src/*" = ["host-fallback"]}', ["float64-cast"]),
        ('per-file-ignores = {"**/src/**/*.py" = ["host-fallback"]}', ["float64-cast"]),
        ('per-file-ignores = {"src/" = ["host-fallback"]}', ["float64-cast"]),
        ('per-file-ignores = {"program.py" = ["host-fallback"]}', ["float64-cast"]),
        (
            'per-file-ignores = {"./program.py" = ["host-fallback"]}',
            ["host-fallback", "float64-cast"],
        ),
        ('per-file-ignores = {"tests/*" = ["host-fallback"]}', ["host-fallback", "float64-cast"]),
    ],
)
def test_pyproject_silences(tmp_path, monkeypatch, setting, left):
    (tmp_path / "pyproject.toml").write_text(f"[tool.softnpu]\r\n{setting}", encoding="utf-8-sig")
    (folder := tmp_path / "src").mkdir()
    monkeypatch.chdir(folder)
    assert rules(check_source(folder, TWO_WARNINGS)) == left


def test_arguments_come_before_variables_and_those_before_pyproject(tmp_path, monkeypatch):
    def machine(**settings):
        stored = check_source(tmp_path, "", **settings).to_json()
        return stored["chip"], stored["memory_bytes"]

    torch.npu.init()  # so that the variable does not outlast this test
    (tmp_path / "pyproject.toml").write_text('[tool.softnpu]\nchip = "A3"\nmemory = "2 GiB"')
    monkeypatch.chdir(tmp_path)
    assert machine() == ("Ascend910_9391", 2 << 30)
    monkeypatch.setenv("SOFTNPU_CHIP", "Ascend910B4")
    assert machine() == ("Ascend910B4", 2 << 30)
    assert machine(chip="910B", memory=1 << 30) == ("Ascend910B3", 1 << 30)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ('ignore = ["races"]', "unknown rule 'races'"),
        ('ignore = "rank"', "'ignore' .* cannot be 'rank'"),
        ('per-file-ignores = {"a.py" = "rank"}', "must be a list of rules"),
        ("chips = 1", "unknown setting 'chips'"),
        ("memory = true", "the memory is 'True'"),
        ("chip = A2", "cannot read .*pyproject.toml"),
    ],
)
def test_bad_settings(tmp_path, monkeypatch, setting, complaint):
    (tmp_path / "pyproject.toml").write_text(f"[tool.softnpu]\n{setting}")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=complaint):
        check_source(tmp_path, "")


def test_the_context_manager_raises_for_errors_and_prints_warnings(capsys):
    x = torch.ones([2] * 9).npu()
    with pytest.raises(softnpu.CheckError, match=r"error\[rank\]") as raised, softnpu.check():
        x.sin()
    assert rules(raised.value.report) == ["rank"]
    with softnpu.check(ignore=["rank"]):
        x.sin().view(-1).double()
    assert "warning[float64-cast]" in capsys.readouterr().err
    x.sin()  # unchecked again
    assert "SOFTNPU_CHECK" not in os.environ


def test_the_block_s_own_exception_wins(capsys):
    with pytest.raises(KeyError), softnpu.check() as report:
        raise KeyError(torch.ones([2] * 9, device="npu").dim())
    assert rules(report) == ["rank"]
    assert "error[rank]" in capsys.readouterr().err


def test_an_inner_check_keeps_its_findings():
    x = torch.ones(4, device="npu")
    with softnpu.check("A3", raises=False) as outer:
        with softnpu.check(raises=False) as inner:
            x.double()
        torch.fmax(x, x)
    assert (rules(inner), inner.chip) == (["float64-cast"], outer.chip)
    assert rules(outer) == ["host-fallback"]


def test_the_manual_covers_every_rule():
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "checker.md").read_text()
    assert (
        dict(re.findall(r"^\| `([\w-]+)` \| (error|warning|note) \|", manual, re.M)) == SEVERITIES
    )


def check_with_library(folder, library, source):
    """As under tox, where the maintainer's own code lies in site-packages."""
    (packages := folder / "site-packages").mkdir()
    (packages / "library.py").write_text(library)
    prelude = f"import runpy\nlibrary = runpy.run_path({str(packages / 'library.py')!r})\n"
    return check_source(folder, prelude + "x = torch.ones([2] * 8).npu()[None]\n" + source)


def test_two_faults_of_a_library_behind_one_line_stay_apart(tmp_path):
    library = "def f(x): return x.sin()\ndef g(x): return x.sin()\n"
    report = check_with_library(tmp_path, library, "for name in 'fg': library[name](x)")
    assert [finding.library.number for finding in report.errors] == [1, 2]


def test_a_comment_holds_in_a_library(tmp_path):
    library = "def f(x): return x.sin()  # softnpu: ignore[rank]\n"
    report = check_with_library(tmp_path, library, "library['f'](x)")
    assert (report.findings, report.to_json()["silenced"]) == ([], 1)
