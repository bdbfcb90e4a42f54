// The effects of those of PyTorch's operators whose schemas and tags leave something out.
#include "core/call.h"

namespace softnpu::core {
namespace {

bool is_mask(const at::Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

bool is_device_mask(const at::Tensor& index) { return index.is_privateuseone() && is_mask(index); }

bool is_uploaded(const at::Tensor& index) {
  return index.is_cpu() && index.dim() > 0 &&
         (is_mask(index) ? index.any().item<bool>() : index.numel() > 0);
}

Wait index_waits(const Call& call) {
  if (any_tensor(call["indices"], is_device_mask)) return Wait::for_shape;
  return any_tensor(call["indices"], is_uploaded) ? Wait::for_indices : Wait::none;
}

Wait index_put_waits(const Call& call) {
  if (any_tensor(call["indices"], is_uploaded)) return Wait::for_indices;
  if (!any_tensor(call["indices"], is_device_mask)) return Wait::none;
  int indices = 0;
  for_each_tensor(call["indices"], [&](const at::Tensor& /*index*/) { ++indices; });
  const bool fills =
      indices == 1 && call["values"].toTensor().numel() == 1 && !call["accumulate"].toBool();
  return fills ? Wait::for_fill : Wait::for_indices;
}

// PyTorch's tag covers every call of these three, but the host may already know the shape.
Wait one_hot_waits(const Call& call) {
  return call["num_classes"].toInt() < 0 ? Wait::for_shape : Wait::none;
}

Wait ctc_loss_waits(const Call& call) {
  const bool on_device =
      any_tensor(call["input_lengths"], std::mem_fn(&at::Tensor::is_privateuseone));
  return on_device ? Wait::for_shape : Wait::none;
}

Wait repeat_interleave_waits(const Call& call) {
  return call["output_size"].isNone() ? Wait::for_shape : Wait::none;
}

}  // namespace

void declare_aten_effects(EffectsTable& table) {
  const auto declare = [&](const Names& operators, Work work, Effects effects = {}) {
    effects.work = work;
    for (const std::string_view name : operators) table.emplace(c10::str("aten::", name), effects);
  };
  using enum Work;

  declare({"empty", "empty_like", "empty_permuted", "empty_quantized", "empty_strided", "new_empty",
           "new_empty_strided", "_empty_affine_quantized", "_empty_per_channel_affine_quantized"},
          allocation);
  declare({"is_coalesced", "is_pinned", "is_same_size", "is_set_to", "record_stream",
           "_efficientzerotensor", "_fused_sdp_choice", "_has_compatible_shallow_copy_type",
           "_has_same_storage_numel", "_lazy_clone", "_nested_get_jagged_dummy",
           "_nested_get_lengths", "_nested_get_max_seqlen", "_nested_get_min_seqlen",
           "_nested_get_offsets", "_nested_get_ragged_idx", "_nnz", "_unsafe_view"},
          metadata);
  // tolist() and numpy() show themselves only by this view, and NumPy may then read any part.
  declare({"resolve_conj"}, metadata, {.partial = {"self"}});
  // Ours call no operator that would show their work.
  declare({"gru", "gru_cell", "lstm", "lstm_cell", "rnn_relu", "rnn_relu_cell", "rnn_tanh",
           "rnn_tanh_cell"},
          kernel);

  declare({"full_like", "new_full", "new_ones", "new_zeros", "ones_like", "rand_like",
           "randint_like", "randn_like", "zeros_like"},
          as_dispatched, {.shape_only = {"self"}});
  declare({"batch_norm", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts",
           "batch_norm_update_stats", "native_batch_norm", "_batch_norm_impl_index"},
          as_dispatched, {.hidden_writes = {"running_mean", "running_var"}});

  // Their out-of-place forms copy all of `self`.
  declare({"index_add_", "index_copy_", "index_fill_", "index_reduce_", "put_", "scatter_",
           "scatter_add_", "scatter_reduce_"},
          as_dispatched, {.writes = Writes::by_index, .partial = {"self"}});
  declare({"index_put_", "_index_put_impl_"}, as_dispatched,
          {.writes = Writes::by_index, .partial = {"self"}, .waits = index_put_waits});
  declare({"embedding_renorm_", "fill_diagonal_", "gather", "index_select", "masked_fill_",
           "masked_scatter_", "masked_select", "take", "take_along_dim", "_unsafe_index",
           "_unsafe_masked_index"},
          as_dispatched, {.partial = {"self"}});
  declare({"embedding", "embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"},
          as_dispatched, {.partial = {"weight"}});
  declare({"index"}, as_dispatched, {.partial = {"self"}, .waits = index_waits});

  declare({"index_put", "_index_put_impl", "_unsafe_index_put"}, as_dispatched,
          {.waits = index_put_waits});
  declare({"one_hot"}, as_dispatched, {.waits = one_hot_waits});
  declare({"_ctc_loss"}, as_dispatched, {.waits = ctc_loss_waits});
  declare({"repeat_interleave.Tensor"}, as_dispatched, {.waits = repeat_interleave_waits});
}

}  // namespace softnpu::core
