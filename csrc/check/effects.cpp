#include "check/effects.h"

#include <c10/core/impl/COW.h>

#include "bridge/host_waits.h"
#include "check/model.h"
#include "runtime/stream.h"

namespace softnpu::check {
namespace {

bool blocks_host(const Operator& op, Values arguments) {
  if (op.support.falls_back) return true;
  if (op.may_block && (op.handle.hasTag(at::Tag::data_dependent_output) ||
                       bridge::has_dynamic_shape(op.handle, arguments)))
    return true;
  if (!op.is_aten || op.is_copy) return false;
  // Indices on the host are uploaded by a blocking copy, and a mask among them must be counted.
  const bool puts = op.name.find("index_put") != std::string::npos;
  bool blocks = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      blocks |= (tensor.is_cpu() && tensor.dim() > 0) ||
                (puts && i == 1 && tensor.scalar_type() == at::kBool);
    });
  }
  return blocks;
}

// Unlike tolist(), numpy() works on a tensor that it has just detached, and that its array keeps.
bool is_numpy_call(const Call& call, const at::Tensor& tensor) {
  return call.op->name == "aten::resolve_conj" &&
         tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() == nullptr;
}

Lane current_lane(Timeline& timeline, c10::DeviceIndex device) {
  return timeline.lane_of(runtime::current_stream(device));
}

// Upstream makes both devices' streams wait for each other, before such a copy and after it.
void meet(Timeline& timeline, c10::Device first, c10::Device second) {
  if (!first.is_privateuseone() || !second.is_privateuseone()) return;
  const Lane one = current_lane(timeline, first.index());
  const Lane other = current_lane(timeline, second.index());
  timeline.wait(one, other);
  timeline.wait(other, one);
}

void begin_copy(Call& call, Values arguments) {
  if (call.op->name == "aten::clone") return;
  const bool has_target = call.op->name == "aten::copy_";
  const at::Tensor& source = arguments[has_target ? 1 : 0].toTensor();
  const c10::Device target = has_target
                                 ? arguments[0].toTensor().device()
                                 : arguments[3].toOptional<c10::Device>().value_or(source.device());
  if (target == source.device()) return;
  call.source.emplace(source);
  call.non_blocking = arguments[has_target ? 2 : 5].toBool();
  if (has_target) meet(LockedModel()->timeline, source.device(), target);
}

void end_copy(const Call& call, const Endpoint& source, const Endpoint& target) {
  const LockedModel model;
  meet(model->timeline, source.device, target.device);
  const bool downloads = target.device.is_cpu();
  const Endpoint& host = downloads ? target : source;
  const c10::Device device = (downloads ? source : target).device;
  if (!host.device.is_cpu() || !device.is_privateuseone() || !host.region) return;
  if (call.non_blocking && host.is_pinned && host.is_contiguous)
    return model->transfers.start(call.action(device.index(), downloads), *host.region);
  // A download to any other memory blocks. So does such an upload in upstream today, but PyTorch
  // does not promise it, and a program that relies on it breaks when its batches are pinned.
  if (!call.non_blocking || downloads) model->finish(runtime::current_stream(device.index()));
  model->note(model->transfers.use_on_host({call.action(std::nullopt, downloads), *host.region}));
}

}  // namespace

std::optional<Finding> use_on_device(Races& races, const at::Tensor& tensor, const Action& action,
                                     bool is_partial) {
  const void* block = block_under(tensor);
  // A write to a lazy clone goes to a block that does not exist yet.
  if (block == nullptr ||
      (action.writes && c10::impl::cow::is_cow_data_ptr(tensor.storage().data_ptr())))
    return std::nullopt;
  return races.access(block, {action, Region(*tensor.unsafeGetTensorImpl()), is_partial});
}

void use_on_host(const Call& call, Values arguments) {
  const LockedModel model;
  std::optional<Finding> found;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = call.op->parameters[i];
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (!parameter.is_read || !tensor.is_cpu() || block_under(tensor) == nullptr) return;
      const Access use{call.action(std::nullopt, parameter.is_written),
                       Region(*tensor.unsafeGetTensorImpl()), parameter.is_partial};
      if (is_numpy_call(call, tensor)) return model->transfers.view_on_host(use, tensor);
      if (auto early = model->transfers.use_on_host(use)) found = std::move(early);
    });
  }
  model->note(std::move(found));
}

void note_inner_call(Call& kernel, const Operator& op, Values arguments) {
  kernel.is_blocking |= op.may_block && bridge::has_dynamic_shape(op.handle, arguments);
}

void begin_kernel(Call& call, Values arguments) {
  call.is_blocking = blocks_host(*call.op, arguments);
  if (call.op->is_copy) {
    begin_copy(call, arguments);
  } else if (!call.is_blocking && any_transfer_pending()) {
    use_on_host(call, arguments);  // the launch reads scalars and lists of lengths
  }
  const LockedModel model;
  std::optional<Finding> found;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = call.op->parameters[i];
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (!parameter.is_read || !tensor.is_privateuseone()) return;
      auto race = use_on_device(model->races, tensor,
                                call.action(tensor.device().index(), parameter.is_written),
                                parameter.is_partial);
      if (!found) found = std::move(race);
    });
  }
  model->note(std::move(found));
}

void end_kernel(const Call& call, Values results) {
  {
    const LockedModel model;
    for_each_tensor(results, [&](const at::Tensor& tensor) {
      const void* block = tensor.is_privateuseone() ? block_under(tensor) : nullptr;
      if (std::ranges::count(call.new_blocks, block) > 0) model->note(model->races.returned(block));
    });
    if (call.is_blocking) model->finish(runtime::current_stream(call.device.value()));
  }
  if (call.source && !results.empty())
    end_copy(call, *call.source, Endpoint(results[0].toTensor()));
}

}  // namespace softnpu::check
