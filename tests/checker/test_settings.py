"""Settings from arguments, variables and pyproject.toml."""

import pytest
import torch

from tests.checker.programs import TWO_WARNINGS, check_source, rules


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
