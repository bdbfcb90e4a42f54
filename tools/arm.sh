#!/bin/bash
# Cross-compiles softnpu for AArch64 in build/arm, and runs pytest there under emulation.
#
#   tools/arm.sh                                    # a few tests of every family of kernels
#   CPUS=cortex-a53 tools/arm.sh tests/ops/aten/test_matmul.py -k addend
#
# It needs micromamba, Debian's g++-aarch64-linux-gnu and qemu-user, and the dependency group `dev`
# on PATH. Emulation shows neither speed nor Arm's weaker order of memory accesses.
set -euo pipefail
cd "$(dirname "$0")/.."

# One for each instruction set: Armv8.0, and Armv8.2 with fp16 and dotprod, as Kunpeng 920 has.
cpus=${CPUS:-cortex-a53 neoverse-n1}
# Its wheel for AArch64 is a small CPU build. That of 2.10.0 does not load on Armv8.0.
torch_version=2.9.1
# The same as here, so that pip compiles the bytecode without emulation.
python_version=$(python -c 'import sysconfig; print(sysconfig.get_python_version())')

work=$PWD/build/arm
prefix=$work/python-$python_version-torch-$torch_version
packages=$prefix/lib/python$python_version/site-packages
emulated_python=$prefix/bin/emulated-python

require_programs() {
  for program in aarch64-linux-gnu-g++ qemu-aarch64 micromamba cmake ninja; do
    command -v $program >/dev/null || { echo "$0 needs $program on PATH." >&2; exit 1; }
  done
}

install_packages() {
  python -m pip install --quiet --upgrade --target "$packages" "$@"
}

create_environment() {
  local for_arm=(--only-binary=:all: --platform=manylinux_2_28_aarch64 --platform=manylinux2014_aarch64)
  rm -rf "$prefix"
  micromamba create --yes --quiet --prefix "$prefix" --platform linux-aarch64 \
    --override-channels --channel conda-forge "python=$python_version"
  # pip would choose torch's dependencies for this machine, and so take CUDA's.
  install_packages "${for_arm[@]}" --no-deps "torch==$torch_version"
  install_packages "${for_arm[@]}" --group test filelock fsspec jinja2 networkx sympy typing-extensions

  # Python takes this script for sys.executable, so its child processes are emulated too.
  cat >"$emulated_python" <<'END'
#!/bin/sh
exec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0" "${0%/*}/python" "$@"
END
  chmod +x "$emulated_python"
}

# Takes the name of the build's folder, and then CMake's arguments.
cross_compile() {
  cmake -GNinja --log-level=WARNING --toolchain "$PWD/cmake/Aarch64.cmake" -DSOFTNPU_WERROR=ON \
    -B "$work/$1" "${@:2}"
  cmake --build "$work/$1"
}

install_softnpu() {
  cross_compile kernels -S csrc/kernels
  # Under this policy of CMake 4.1, the target's Python is asked for its headers and its modules'
  # suffix. It starts its own emulator.
  cross_compile backend -S . -DPython_EXECUTABLE="$emulated_python" \
    -DCMAKE_POLICY_DEFAULT_CMP0190=NEW -DCMAKE_CROSSCOMPILING_EMULATOR=env \
    -DSOFTNPU_TORCH="$packages/torch" -DSOFTNPU_KERNELS="$work/kernels/libkernels.a"
  cmake --install "$work/backend" --prefix "$work/installed"
  install_packages --no-deps --no-build-isolation --config-settings=install.strip=false \
    --config-settings=cmake.define.SOFTNPU_BACKENDS="$work/installed/softnpu/_compiled" .
}

require_programs
[[ -x $emulated_python ]] || create_environment
install_softnpu

# Random calls of every kernel, and the exact cases that they would miss.
if (($# == 0)); then
  set -- tests/fuzz/test_fuzz_{attention,pointwise,products,recurrent,rows}.py \
    tests/kernels/test_instruction_sets.py::test_arm_sets_follow_the_hardware_capabilities \
    tests/kernels/test_instruction_sets.py::test_subnormals_are_flushed_only_inside_a_recurrent_layer \
    tests/ops/aten/test_arithmetic.py::test_casts_equal_the_cpu_s \
    tests/ops/aten/test_attention.py::test_nan_reaches_only_its_query \
    tests/ops/aten/test_pointwise.py::test_boundaries_and_non_finite_values_follow_the_cpu \
    tests/ops/aten/test_recurrent.py::test_extreme_values_propagate_as_on_the_cpu \
    tests/ops/aten/test_rows.py::test_softmax_of_non_finite_values_follows_the_cpu \
    tests/ops/aten/test_upsample.py::test_non_finite_values_spread_as_on_the_cpu \
    tests/ops/npu/test_products.py::test_int8_sums_{are_exact,of_extremes_do_not_saturate}
fi

# An emulated thread that spins would take a core from one that works.
export OMP_WAIT_POLICY=passive SOFTNPU_FUZZ_CASES=${SOFTNPU_FUZZ_CASES:-25}
status=0
for cpu in $cpus; do
  echo "On $cpu:"
  QEMU_CPU=$cpu "$emulated_python" -m pytest "$@" || status=$?
done
exit $status
