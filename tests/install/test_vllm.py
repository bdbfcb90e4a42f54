"""What `softnpu install-vllm` asks of pip."""

from softnpu._install import vllm


def test_the_later_package_decides_versions_except_those_of_fastapi(monkeypatch):
    declared = {
        "vllm": ["fastapi[standard]>=0.133", "transformers>=5", "torch==2.11", "x; extra == 'y'"],
        "vllm-ascend": ["fastapi<0.124", "transformers==5.14.1", "torch-npu", "triton-ascend"],
    }
    monkeypatch.setattr(vllm.metadata, "requires", declared.get)
    assert sorted(vllm._requirements("vllm", "vllm-ascend")) == [
        "fastapi[standard]",
        "fastapi[standard]>=0.133",
        "transformers==5.14.1",
    ]
