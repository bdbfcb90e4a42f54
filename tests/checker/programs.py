"""Programs written as a diff from the faulty one to its fixed version.

A line that starts with "-" is only in the faulty program, and one with "+" only in the fixed one.
`# here` marks the line of the finding, and `# there` a line that its remarks must name.
"""

import runpy
import textwrap

import softnpu

PRELUDE = """\
import torch, torch_npu
import torch.nn.functional as F
"""
TWO_WARNINGS = """
    x = torch.ones(4, device="npu")
    torch.fmax(x, x)
    x.double()
    """


def write(folder, source, *, fixed=False, name="program.py"):
    dropped = "-" if fixed else "+"
    lines = [line for line in textwrap.dedent(source).splitlines() if line[:1] != dropped]
    text = "\n".join(line[2:] if line[:2] in ("- ", "+ ", "  ") else line for line in lines)
    is_diff = any(line[:2] in ("- ", "+ ") for line in textwrap.dedent(source).splitlines())
    file = folder / (f"fixed_{name}" if fixed else name)
    file.write_text(PRELUDE + (text if is_diff else textwrap.dedent(source)) + "\n")
    return file


def marked(file, mark):
    return [n for n, line in enumerate(file.read_text().splitlines(), 1) if f"# {mark}" in line]


def check_file(file, **settings):
    with softnpu.check(raises=False, **settings) as report:
        runpy.run_path(str(file), run_name="__main__")
    return report


def check_source(folder, source, **settings):
    return check_file(write(folder, source), **settings)


def assert_one_finding(report, file, rule):
    found = [(it.rule, it.file, it.line) for it in report.findings]
    assert found == [(rule, str(file), *marked(file, "here"))], report
    (finding,) = report.findings
    assert set(marked(file, "there")) <= {remark.line.number for remark in finding.remarks}
    return finding


def assert_only_the_faulty_one_is_found(folder, rule, source, **settings):
    file = write(folder, source)
    finding = assert_one_finding(check_file(file, **settings), file, rule)
    fixed = check_file(write(folder, source, fixed=True), **settings)
    assert fixed.findings == [], fixed
    return finding


def check_with_library(folder, library, source):
    """As under tox, where the maintainer's own code lies in site-packages."""
    (packages := folder / "site-packages").mkdir()
    (packages / "library.py").write_text(library)
    prelude = f"import runpy\nlibrary = runpy.run_path({str(packages / 'library.py')!r})\n"
    return check_source(folder, prelude + "x = torch.ones([2] * 8).npu()[None]\n" + source)


def rules(report):
    return [finding.rule for finding in report.findings]


def places(report):
    return [(it["rule"], it["line"], it["count"]) for it in report["findings"]]
