#include "distributed/buffers.h"

#include "bridge/alias.h"
#include "runtime/allocator.h"

namespace softnpu::distributed {

Buffers::Buffers(at::TensorList tensors, bool written) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.is_privateuseone(), "hccl needs npu tensors, but got one on ",
                tensor.device());
    TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
                "hccl needs dense tensors, but got ", tensor.toString());
    aliases_.push_back(bridge::host_alias(
        tensor, bridge::host_alias(*tensor.storage().unsafeGetStorageImpl(), written)));
    holds_.push_back(runtime::hold_memory(tensor.storage()));
  }
}

Tensors Buffers::open() {
  Tensors flat;
  for (const at::Tensor& alias : aliases_) {
    packed_.push_back(alias.resolve_conj().resolve_neg().contiguous());
    flat.push_back(packed_.back().as_strided({alias.numel()}, {1}));
  }
  return flat;
}

void Buffers::write_back() const {
  for (size_t i = 0; i < packed_.size(); ++i) {
    if (!packed_[i].is_same(aliases_[i])) aliases_[i].copy_(packed_[i]);
  }
}

}  // namespace softnpu::distributed
