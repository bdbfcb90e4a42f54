#include "bridge/excerpt.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/native/IndexingUtils.h>
#include <ATen/ops/_unique.h>
#include <ATen/ops/where.h>

namespace softnpu::bridge {
namespace {

// Copying this many elements takes as long as finding a part at all.
constexpr int64_t kSmallestWhole = 1 << 15;
// Copying this many takes as long as sorting one index.
constexpr int64_t kElementsPerIndex = 16;

bool pays(const at::Tensor& whole, int64_t indices, int64_t written) {
  return indices > 0 && indices <= whole.numel() / kElementsPerIndex &&
         written <= whole.numel() / 2;
}

bool lies_within(const at::Tensor& index, int64_t least, int64_t end) {
  return (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt) &&
         index.min().item<int64_t>() >= least && index.max().item<int64_t>() < end;
}

// The distinct values, and each element's place among them.
std::tuple<at::Tensor, at::Tensor> distinct(const at::Tensor& index) {
  return at::_unique(index.contiguous(), /*sorted=*/true, /*return_inverse=*/true);
}

c10::List<std::optional<at::Tensor>> in_dimension(int64_t dim, const at::Tensor& index) {
  c10::List<std::optional<at::Tensor>> indices;
  indices.resize(dim);
  indices.push_back(index);
  return indices;
}

}  // namespace

std::optional<Excerpt> Excerpt::of(std::span<const c10::IValue> arguments) {
  const at::Tensor& whole = arguments[0].toTensor();
  if (whole.layout() != at::kStrided || whole.numel() < kSmallestWhole) return std::nullopt;
  try {
    if (arguments[1].isList()) return at_coordinates(whole, arguments[1].to<Indices>());
    if (arguments[1].isInt()) {
      return along(whole, at::maybe_wrap_dim(arguments[1].toInt(), whole.dim()),
                   arguments[2].toTensor(), 2);
    }
    if (!whole.is_contiguous()) return std::nullopt;
    const at::Tensor& flat = arguments[1].toTensor();  // of put_
    return along(whole.view(-1), 0, at::where(flat < 0, flat + whole.numel(), flat), 1);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

std::optional<Excerpt> Excerpt::along(at::Tensor whole, int64_t dim, const at::Tensor& index,
                                      size_t position) {
  const bool scatters = whole.dim() > 1 && index.dim() == whole.dim();
  at::Tensor stored = index;  // without the repeats of an expansion
  for (int64_t d = 0; d < index.dim(); ++d) {
    if (index.stride(d) == 0 && index.size(d) > 1) stored = stored.narrow(d, 0, 1);
  }
  const int64_t written = index.numel() * (scatters ? 1 : whole.numel() / whole.size(dim));
  if (!pays(whole, stored.numel(), written) || !lies_within(stored, 0, whole.size(dim)))
    return std::nullopt;
  for (int64_t d = 0; scatters && d < whole.dim(); ++d) {
    if (d != dim) whole = whole.narrow(d, 0, index.size(d));
  }
  const auto [rows, places] = distinct(stored);
  Excerpt excerpt;
  excerpt.whole_ = std::move(whole);
  excerpt.rows_ = in_dimension(dim, rows);
  excerpt.position_ = position;
  excerpt.renumbered_ = places.to(index.scalar_type()).expand_as(index);
  return excerpt;
}

std::optional<Excerpt> Excerpt::at_coordinates(const at::Tensor& whole, const Indices& indices) {
  const std::vector<at::Tensor> coordinates =
      at::expand_outplace(at::native::expandTensors(whole, indices));
  const auto first = std::ranges::find_if(coordinates, &at::Tensor::defined);
  if (first == coordinates.end()) return std::nullopt;
  int64_t row_size = whole.numel();
  for (int64_t d = 0; d < std::ssize(coordinates); ++d)
    row_size /= coordinates[d].defined() ? whole.size(d) : 1;
  if (!pays(whole, first->numel(), first->numel() * row_size)) return std::nullopt;

  at::Tensor numbers;  // of the rows, in row-major order
  for (int64_t d = 0; d < std::ssize(coordinates); ++d) {
    if (!coordinates[d].defined()) continue;
    const int64_t size = whole.size(d);
    if (!lies_within(coordinates[d], -size, size)) return std::nullopt;
    const at::Tensor own = coordinates[d].to(whole.device(), at::kLong).remainder(size);
    numbers = numbers.defined() ? numbers * size + own : own;
  }
  auto [rows, places] = distinct(numbers);
  Excerpt excerpt;
  excerpt.whole_ = whole;
  excerpt.rows_.resize(coordinates.size());
  for (int64_t d = std::ssize(coordinates) - 1; d >= 0; --d) {
    if (!coordinates[d].defined()) continue;
    excerpt.rows_[d] = rows.remainder(whole.size(d));
    rows = rows.div(whole.size(d), "floor");
  }
  // Indexing moves dimensions that are not neighbours to the front.
  const bool in_place = at::native::hasContiguousSubspace(coordinates);
  excerpt.position_ = 1;
  excerpt.renumbered_ = in_dimension(in_place ? first - coordinates.begin() : 0, places);
  return excerpt;
}

at::Tensor Excerpt::read() const { return whole_.index(rows_); }

void Excerpt::write(const at::Tensor& part) const { whole_.index_put_(rows_, part); }

void Excerpt::redirect(std::span<c10::IValue> arguments, const at::Tensor& part) const {
  arguments[0] = part;
  arguments[position_] = renumbered_;
}

}  // namespace softnpu::bridge
