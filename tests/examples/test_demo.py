import re
import runpy
import sys
from pathlib import Path

import pytest

DEMO = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "char_gru.py"))
TEXT = "Ça tombe, ça tombe.\n" * 20


def test_loss_falls(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "text").write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["demo", str(path), "--steps", "20"])
    DEMO["main"]()
    output = capsys.readouterr().out
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 4
    assert re.search(r"Sample:.*tombe.*npu [\d,]+, cpu [\d,]+", output, re.DOTALL)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert DEMO["read_text"](path) == TEXT


@pytest.mark.parametrize("line", ["# coding: latin-1 é", "\x1b[31m§±¶\x07", "天地玄黄 😀"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_odd_text_is_not_taken_for_another_encoding(tmp_path, line, encoding):
    text = f"{line}\n" * 40
    (path := tmp_path / "text").write_text(text, encoding=encoding)
    assert DEMO["read_text"](path) == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"short", "5 characters"), (TEXT.encode("cp1252"), "UTF-8"), (b"a\0" * 200, "NUL")],
)
def test_unusable_text_is_explained(tmp_path, data, cause):
    (path := tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        DEMO["read_text"](path)
