"""Which line is blamed."""

import sys

import pytest
import torch

import softnpu
import torch_npu
from softnpu._C import Owner
from softnpu.checker.program import owner_of
from tests.checker.programs import assert_one_finding, check_file, check_with_library, write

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


def test_two_faults_of_a_library_behind_one_line_stay_apart(tmp_path):
    library = "def f(x): return x.sin()\ndef g(x): return x.sin()\n"
    report = check_with_library(tmp_path, library, "for name in 'fg': library[name](x)")
    assert [finding.library.number for finding in report.errors] == [1, 2]


@pytest.mark.parametrize(
    ("file", "owner"),
    [
        *(
            pytest.param(it.__file__, Owner.FRAMEWORK, id=it.__name__)
            for it in (softnpu, torch_npu, torch.npu)
        ),
        ("/env/site-packages/softnpu/_backend/module.py", Owner.FRAMEWORK),
        ("/env/site-packages/torch_npu/module.py", Owner.FRAMEWORK),
        ("/env/site-packages/torch/_tensor_str.py", Owner.EXEMPT),
        ("/env/site-packages/timm/module.py", Owner.LIBRARY),
        ("/project/train.py", Owner.USER),
    ],
)
def test_whose_code_a_file_is(file, owner):
    assert owner_of(file) == owner
