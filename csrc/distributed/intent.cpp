#include "distributed/intent.h"

#include <ATen/ops/tensor.h>

namespace softnpu::distributed {
namespace {

// After these come the bytes that are expected from each rank, and then those sent to each.
enum Field : uint8_t { kKind, kRoot, kOp, kDtype, kSizes };

std::string describe(const int64_t* fields) {
  constexpr std::array kOps{"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"};
  const auto reduction = [&] {
    return c10::str(" with ", kOps.at(fields[kOp]), " in ", at::ScalarType(fields[kDtype]));
  };
  switch (Intent::Kind(fields[kKind])) {
    case Intent::Kind::barrier: return "a barrier";
    case Intent::Kind::broadcast: return c10::str("a broadcast from rank ", fields[kRoot]);
    case Intent::Kind::all_reduce: return "a reduce or all_reduce" + reduction();
    case Intent::Kind::reduce_scatter: return "a reduce_scatter" + reduction();
    default: return "a gather, scatter or all_to_all";
  }
}

}  // namespace

at::Tensor Intent::encoded() const {
  std::vector<int64_t> fields{static_cast<int64_t>(kind), root, op, static_cast<int64_t>(dtype)};
  for (const at::TensorList& tensors : {received, sent}) {
    for (const at::Tensor& tensor : tensors)
      fields.push_back(tensor.defined() ? static_cast<int64_t>(tensor.nbytes()) : 0);
  }
  return at::tensor(fields);
}

void check_intents(at::TensorList encoded) {
  const size_t ranks = encoded.size();
  const auto of = [&](size_t rank) { return encoded[rank].const_data_ptr<int64_t>(); };
  for (size_t rank = 1; rank < ranks; ++rank) {
    TORCH_CHECK_WITH(DistBackendError, std::equal(of(0), of(0) + kSizes, of(rank)),
                     "hccl: rank 0 calls ", describe(of(0)), ", but rank ", rank, " calls ",
                     describe(of(rank)));
  }
  for (size_t source = 0; source < ranks; ++source) {
    for (size_t target = 0; target < ranks; ++target) {
      const int64_t sent = of(source)[kSizes + ranks + target];
      const int64_t expected = of(target)[kSizes + source];
      TORCH_CHECK_WITH(DistBackendError, sent == expected, "hccl: in ", describe(of(0)), ", rank ",
                       source, " gives ", sent, " bytes, but rank ", target, " expects ", expected);
    }
  }
}

}  // namespace softnpu::distributed
