#include "triton/launch.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <deque>
#include <mutex>

#include "bridge/alias.h"
#include "core/effects.h"
#include "graph/undo_log.h"
#include "runtime/pinned_memory.h"
#include "triton/machine.h"

namespace softnpu::triton {
namespace {

// About 20 microseconds of lanes, which is what waking a thread costs.
constexpr int64_t kWorkForAThread = 1 << 15;

std::mutex programs_mutex;
std::deque<Program> programs;

const Program& program_numbered(int64_t number) {
  const std::scoped_lock lock(programs_mutex);
  TORCH_CHECK(number >= 0 && number < std::ssize(programs), "There is no kernel ", number);
  return programs[number];
}

// From its first element to its last.
Allocation extent_of(const at::Tensor& tensor, const Program& program, const Parameter& parameter,
                     c10::Device device) {
  if (tensor.numel() == 0) return {};
  const bool is_pinned = tensor.is_cpu() && runtime::is_pinned(tensor.const_data_ptr());
  TORCH_CHECK_VALUE(tensor.device() == device || is_pinned, program.name, " runs on ", device,
                    ", but ", parameter.name, " is on ", tensor.device(),
                    tensor.is_cpu() ? " and is not pinned" : "");
  bridge::check_storage(tensor);
  const void* data = parameter.is_written ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
  Allocation extent{
      std::bit_cast<uintptr_t>(data),
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
  if (graph::UndoLog::listening() != nullptr)
    extent.hold = runtime::allocation_at(extent.begin).hold;
  return extent;
}

// Each list has its parameters in order. `numbers` are lanes.
void launch(at::TensorList read, at::TensorList written, at::IntArrayRef numbers, int64_t kernel,
            at::IntArrayRef sizes, c10::Device device) {
  const Program& program = program_numbered(kernel);
  TORCH_CHECK_VALUE(sizes.size() == 3 && std::ranges::min(sizes) >= 0, program.name,
                    " cannot have the grid ", sizes);
  const Grid grid{sizes[0], sizes[1], sizes[2]};
  const auto take = [](auto& list) -> const auto& {
    const auto& first = list.at(0);
    list = list.slice(1);
    return first;
  };
  std::vector<Lane> arguments;
  std::vector<Allocation> tensors;
  for (const Parameter& parameter : program.parameters) {
    Allocation& extent = tensors.emplace_back();
    if (parameter.element_bytes == 0) {
      arguments.push_back(take(numbers));
    } else {
      extent = extent_of(take(parameter.is_written ? written : read), program, parameter, device);
      arguments.push_back(static_cast<Lane>(extent.begin | tensors.size() << kAddressBits));
    }
  }

  const int64_t count = c10::multiply_integers(sizes);
  if (count == 0) return;
  const int64_t work = Machine(program, grid, arguments, tensors).run(0);
  const auto run = [&](int64_t begin, int64_t end) {
    Machine machine(program, grid, arguments, tensors);
    for (int64_t position = begin; position < end; ++position) machine.run(position);
  };
  if (program.is_ordered || graph::UndoLog::listening() != nullptr) return run(1, count);
  at::parallel_for(1, count, 1 + kWorkForAThread / (work + 1), run);
}

}  // namespace

int64_t load_program(Program program) {
  const std::scoped_lock lock(programs_mutex);
  programs.push_back(std::move(program));
  return std::ssize(programs) - 1;
}

TORCH_LIBRARY_FRAGMENT(softnpu, library) {
  library.def(
      "triton_launch(Tensor(a)[] read, Tensor(b!)[] written, int[] numbers, int kernel, int[] "
      "grid, Device device) -> ()");
  library.impl("triton_launch", c10::DispatchKey::CompositeExplicitAutograd, launch);
  // As on the chip, autograd knows nothing of a launch, and versions stay as they are.
  for (const auto key : {c10::DispatchKey::Autograd, c10::DispatchKey::ADInplaceOrView})
    library.impl("triton_launch", key, torch::CppFunction::makeFallthrough());
  core::declare_effects("softnpu::triton_launch",
                        {.writes = core::Writes::slots, .partial = {"read", "written"}});
}

}  // namespace softnpu::triton
