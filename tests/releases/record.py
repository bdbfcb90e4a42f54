"""Records what a release promises: its public names, and files that it wrote.

With that release installed: python tests/releases/record.py COMMIT
"""

import enum
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import softnpu
import torch_npu

HERE = Path(__file__).parent
PACKAGES = ("softnpu", "torch_npu")


def is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] in PACKAGES


def parameters(function):
    """As in a signature, without annotations. None if it cannot be inspected."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    bare = [it.replace(annotation=it.empty) for it in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r" at 0x\w+", "", text)


def describe(path, value):
    """Pairs of a dotted name and its signature or constant value, for it and its members."""
    if isinstance(value, int) and not isinstance(value, bool):
        yield path, int(value)
    elif isinstance(value, enum.Enum):
        yield path, value.value if isinstance(value.value, int | str) else None
    elif inspect.isclass(value) and issubclass(value, enum.Enum):
        for member in value:
            yield from describe(f"{path}.{member.name}", member)
    else:
        is_defined = inspect.isfunction(value) or inspect.isclass(value)
        yield path, parameters(value) if is_defined and is_ours(value) else None
        owner = value if inspect.isclass(value) else type(value)
        names = {name for base in owner.__mro__ if is_ours(base) for name in vars(base)}
        for name in sorted(name for name in names if not name.startswith("_")):
            member = inspect.getattr_static(owner, name)
            yield f"{path}.{name}", parameters(getattr(owner, name)) if callable(member) else None


def public_modules():
    yield from (softnpu, torch_npu, torch_npu._C)
    found = [it.name for it in pkgutil.walk_packages(torch_npu.__path__, "torch_npu.")]
    found += [name for name in sys.modules if name.startswith("torch_npu.")]
    # Last, since importing transfer_to_npu changes torch.
    for name in sorted(found, key=lambda name: "transfer_to_npu" in name):
        if "._" not in name:
            yield importlib.import_module(name)


def public_names(module):
    names = set(getattr(module, "__all__", ()))
    for name, value in vars(module).items():
        is_operator = isinstance(value, torch._ops.OpOverloadPacket)
        is_constant = isinstance(value, int | str) and not name.startswith("_")
        is_defined_here = getattr(value, "__module__", None) == module.__name__
        is_public = not name.startswith("_") or module is torch_npu._C
        if is_operator or (is_public and is_defined_here) or (is_constant and module is torch_npu):
            names.add(name)
    return sorted(names - {"TYPE_CHECKING", "_operator"})


def names():
    with softnpu.check(raises=False) as report:
        torch.ones(1).npu().double()
    found = {"torch.version.cann": None, "torch.distributed.is_hccl_available": None}
    for owner in ("torch.Tensor", "torch.nn.Module", "torch.UntypedStorage"):
        found |= {
            f"{owner}.{it}": None
            for it in dir(pkgutil.resolve_name(owner))
            if "npu" in it.split("_")
        }
    found |= {name: "module" for name in sys.modules if name.startswith("torch.npu")}
    for path, value in (("report", report), ("finding", report.findings[0])):
        found |= dict(describe(path, value))
        found |= {f"{path}.{name}": None for name in vars(value) if not name.startswith("_")}
    for module in public_modules():
        found[module.__name__] = "module"
        for name in public_names(module):
            found |= dict(describe(f"{module.__name__}.{name}", getattr(module, name)))
    return dict(sorted(found.items()))


def schemas():
    found = [it for it in torch._C._jit_get_all_schemas() if it.name.startswith(("npu::", "atb::"))]
    return sorted(map(str, found))


def flags():
    def in_help(pattern, *command):
        text = subprocess.check_output([sys.executable, "-m", *command, "--help"], text=True)
        return sorted(set(re.findall(pattern, text, re.MULTILINE)))

    return {
        "softnpu": in_help(r"^    (\w+)", "softnpu"),
        "softnpu check": in_help(r"^  (--?\w[\w-]*)", "softnpu", "check"),
        "pytest": in_help(r"--npu-[\w-]+", "pytest"),
    }


def checkpoint():
    """One of everything that a checkpoint holds in a form of the device's own."""
    torch.manual_seed(7)
    torch.npu.config.allow_internal_format = True
    table = torch.arange(512.0).view(16, 32).npu()
    weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]).npu())
    weight.grad = torch.tensor([0.5, 0.25]).npu()
    optimizer = torch_npu.optim.NpuFusedAdamW([weight], lr=0.1, weight_decay=0.5)
    optimizer.step()
    return {
        "table": table,
        "view": table[2:, ::3],
        "bfloat16": table.to("npu:1", torch.bfloat16),
        "tiled": torch_npu.npu_format_cast(table.half(), torch_npu.Format.FRACTAL_NZ),
        "format": torch_npu.Format.FRACTAL_NZ,
        "weight": weight,
        "optimizer": optimizer.state_dict(),
        "scaler": torch.npu.amp.GradScaler(init_scale=8.0).state_dict(),
        "generator": torch.npu.get_rng_state(),
        "next_draw": torch.rand(4, device="npu").cpu(),
    }


def report(folder, over=None):
    """Checks faulty/train.py, under the settings beside it, and writes the report to `folder`."""
    for name in ("train.py", "pyproject.toml"):
        Path(folder, name).write_bytes((HERE / "faulty" / name).read_bytes())
    if over:
        Path(folder, "report.json").write_bytes(over.read_bytes())
    command = [sys.executable, "-m", "softnpu", "check", "--json", "report.json", "train.py"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    return Path(folder, "report.json").read_text().replace(f"{folder}/", "")


if __name__ == "__main__":
    release = HERE / sys.argv[1]
    release.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        (release / "report.json").write_text(report(folder))
    torch.save(checkpoint(), release / "checkpoint.pt")
    surface = {"flags": flags(), "schemas": schemas(), "names": names()}
    (release / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")
