#include "distributed/work.h"

#include <ATen/EmptyTensor.h>

#include "bridge/alias.h"
#include "runtime/stream.h"
#include "runtime/watcher.h"

namespace softnpu::distributed {

using runtime::notify;
using runtime::Watcher;

Buffers::Buffers(at::TensorList tensors, bool written) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.is_privateuseone(), "hccl needs npu tensors, but got one on ",
                tensor.device());
    TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
                "hccl needs dense tensors, but got ", tensor.toString());
    const size_t needed = at::detail::computeStorageNbytes(
        tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    TORCH_CHECK(needed <= tensor.storage().nbytes(), "hccl got a tensor whose storage was freed");
    aliases_.push_back(bridge::host_alias(
        tensor, bridge::host_alias(*tensor.storage().unsafeGetStorageImpl(), written)));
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

Work::Work(int rank, c10d::OpType type, const char* title, Tensors results)
    : c10d::Work(rank, type, title, results),
      results_(std::move(results)),
      future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors())) {
  // As the first callback, this runs when the future has its value and before the program's own.
  future_->addCallback([this](c10::ivalue::Future& future) { finish(future.exception_ptr()); },
                       /*uses_future=*/false);
}

Work::~Work() { notify(&Watcher::forgotten, this); }

void Work::place_on(c10::Stream stream) {
  stream_ = stream;
  notify(&Watcher::recorded, this, stream);
}

bool Work::isCompleted() {
  const bool is_completed = future_->completed();
  if (is_completed) notify(&Watcher::event_finished, this);
  return is_completed;
}

// The base class calls this at the end of a wait. On the chip only a barrier holds up the host.
void Work::synchronize() {
  c10d::Work::synchronize();
  if (!stream_) return;
  notify(&Watcher::awaited, this, runtime::current_stream(stream_->device_index()));
  if (opType_ == c10d::OpType::BARRIER) notify(&Watcher::device_finished, stream_->device_index());
}

// Nobody can tell who waits for a future, so it is assumed that all do.
c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  notify(&Watcher::event_finished, this);
  return future_;
}

void Work::complete(const std::exception_ptr& error) {
  if (error) return future_->setError(error);
  // Callbacks expect the device of the call to be the current one.
  const c10::OptionalDeviceGuard guard(results_.empty() ? std::nullopt
                                                        : std::optional(results_[0].device()));
  future_->markCompleted(results_);
}

Job Work::job(std::function<void()> body) {
  const auto error = std::make_shared<std::exception_ptr>();
  const auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
  auto run = [error, body = std::move(body)] {
    try {
      const PlainDispatch plain;
      body();
    } catch (const c10::Error&) {
      *error = std::current_exception();
    } catch (const std::exception& failure) {
      *error = std::make_exception_ptr(C10_BUILD_ERROR(
          DistBackendError, c10::str("hccl: a rank has failed or is late: ", failure.what())));
    }
  };
  return {std::move(run), [error, self] { self->complete(*error); }};
}

void Work::follow(const std::vector<c10::intrusive_ptr<Work>>& parts) {
  c10::List<c10::intrusive_ptr<c10::ivalue::Future>> futures(
      c10::FutureType::create(c10::ListType::ofTensors()));
  for (const auto& part : parts) futures.push_back(part->future_);
  if (!parts.empty() && parts.back()->stream_) place_on(*parts.back()->stream_);
  c10::collectAll(futures)->addCallback(
      [self = c10::intrusive_ptr<Work>::reclaim_copy(this)](c10::ivalue::Future& all) {
        self->complete(all.exception_ptr());
      });
}

}  // namespace softnpu::distributed
