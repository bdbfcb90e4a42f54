#include "ops/npu/products/grouping.h"

#include "ops/define/checks.h"
#include "ops/npu/products/product.h"

namespace softnpu::ops {
namespace {

constexpr int64_t kNoGroups = -1;
constexpr int64_t kRowGroups = 0;
constexpr int64_t kDepthGroups = 2;
enum class ListType : uint8_t { ends, sizes, pairs };

ListType list_type(const Arguments& args) {
  return ListType(expect_between("group_list_type", args.integer("group_list_type", 0), 0, 2));
}

// How many entries group_list has, if there is one.
std::optional<int64_t> list_length(const Arguments& args) {
  const bool has_pairs = list_type(args) == ListType::pairs;
  if (!args.has("group_list")) return {};
  if (!args["group_list"].isTensor()) {
    const int64_t length = std::ssize(args.integers("group_list"));
    TORCH_CHECK(!has_pairs, "group_list_type 2 needs group_list as a tensor");
    return length > 0 ? std::optional(length) : std::nullopt;
  }
  const Tensor list = args.tensor("group_list");
  expect_index_dtype("group_list", list);
  expect_dims("group_list", list, has_pairs ? 2 : 1);
  if (has_pairs) expect_shape("group_list", list, {list.sym_size(0), 2});
  return list.sym_size(0).guard_int(__FILE__, __LINE__);
}

int64_t concrete_size(const Tensor& tensor, int64_t dim) {
  return tensor.sym_size(dim).guard_int(__FILE__, __LINE__);
}

}  // namespace

Grouping::Grouping(const Arguments& args, Tensors x, Tensors weights)
    : x_(std::move(x)), weights_(std::move(weights)) {
  const std::optional<int64_t> listed = list_length(args);
  const int64_t type = args.integer("group_type", kRowGroups);
  TORCH_CHECK(type == kNoGroups || type == kRowGroups || type == kDepthGroups,
              "group_type must be -1, 0 or 2, but got ", type);
  has_list_ = listed.has_value();
  joins_results_ = expect_between("split_item", args.integer("split_item", 0), 0, 3) >= 2;
  cuts_depth_ = type == kDepthGroups;
  for (const Tensor& weight : weights_) {
    expect_dims("weight", weight, 2, 3);
    groups_ += weight.dim() == 3 ? concrete_size(weight, 0) : 1;
    TORCH_CHECK(!joins_results_ || weight.sym_size(-1) == weights_[0].sym_size(-1),
                "with split_item 2 or 3, every weight must have ", weights_[0].sym_size(-1),
                " columns, but one has shape ", weight.sym_sizes());
  }
  cuts_weight_ = cuts_depth_ && has_list_ && weights_.size() == 1 && weights_[0].dim() == 2;
  if (cuts_weight_) groups_ = *listed;
  cuts_input_ = x_.size() == 1 && (has_list_ || cuts_depth_);

  TORCH_CHECK(cuts_input_ || std::ssize(x_) == groups_, "x must hold a tensor for each of ",
              groups_, " weights, or one tensor that group_list cuts, but holds ", x_.size());
  TORCH_CHECK(!has_list_ || *listed == groups_ || list_type(args) == ListType::pairs,
              "group_list must have an entry for each of ", groups_, " weights, but has ", *listed);
  for (const Tensor& input : x_) {
    if (has_list_ || cuts_depth_ || joins_results_) expect_dims("x", input, 2);
    TORCH_CHECK(!cuts_depth_ || !joins_results_ || input.sym_size(0) == x_[0].sym_size(0),
                "with group_type 2 and one result, every x must have ", x_[0].sym_size(0),
                " rows, but one has shape ", input.sym_sizes());
  }
}

void Grouping::append(int64_t size) {
  ranges_.push_back({covered_, covered_ + size});
  covered_ += size;
}

void Grouping::read_pairs(const Tensor& list, int64_t length) {
  const std::vector<int64_t> numbers =
      read_integers("group_list", list, 0, std::max(length, groups_));
  ranges_.resize(groups_);
  for (size_t i = 0; i < numbers.size(); i += 2) {
    const int64_t size = numbers[i + 1];
    if (size == 0) continue;
    const int64_t group = expect_between("a group in group_list", numbers[i], 0, groups_ - 1);
    TORCH_CHECK(ranges_[group].size() == 0, "group_list names group ", group, " twice");
    ranges_[group] = {covered_, covered_ + size};
    covered_ += size;
  }
}

void Grouping::read_list(const Arguments& args, int64_t length) {
  const ListType type = list_type(args);
  if (type == ListType::pairs) return read_pairs(args.tensor("group_list"), length);
  for (const int64_t number :
       args["group_list"].isTensor()
           ? read_integers("group_list", args.tensor("group_list"), 0, length)
           : args.integers("group_list")) {
    expect_between("group_list", number, 0, length);
    TORCH_CHECK(type == ListType::sizes || number >= covered_, "group_list must not decrease, but ",
                number, " follows ", covered_);
    append(type == ListType::sizes ? number : number - covered_);
  }
}

void Grouping::read_ranges(const Arguments& args) {
  if (args.are_fake()) {
    if (joins_results_ || cuts_depth_ || !cuts_input_) return;
    TORCH_CHECK(!args["group_list"].isTensor(),
                "with split_item 0 or 1, the shapes of the results ",
                "depend on group_list, so it cannot be traced as a tensor");
    return read_list(args, std::numeric_limits<int32_t>::max());
  }
  int64_t length = 0;
  for (const Tensor& input : x_) length += input.size(cut_dim());
  if (has_list_) {
    read_list(args, length);
  } else {
    for (const Tensor& part : cuts_input_ ? unstacked(weights_) : x_)
      append(part.size(cuts_input_ ? 0 : cut_dim()));
  }
  TORCH_CHECK(covered_ <= length, has_list_ ? "group_list" : "the rows of weight",
              " must add up to at most ", length, ", but the sum is ", covered_);
  TORCH_CHECK(has_list_ || covered_ == length, "the rows of weight must add up to the ", length,
              " columns of x, but the sum is ", covered_);
  for (int64_t group = 0; group < groups_ && !cuts_input_; ++group) {
    TORCH_CHECK(ranges_[group].size() == x_[group].size(cut_dim()), "group_list gives group ",
                group, " a size of ", ranges_[group].size(), ", but its x has shape ",
                x_[group].sizes());
  }
  TORCH_CHECK(!cuts_weight_ || weights_[0].size(0) == length, "weight must have ", length,
              " rows, one for each column of x, but has shape ", weights_[0].sizes());
}

std::vector<Grouping::Shape> Grouping::result_shapes() const {
  if (joins_results_) {
    const c10::SymInt cols = weights_[0].sym_size(-1);
    if (cuts_depth_) return {Shape{groups_, x_[0].sym_size(0), cols}};
    c10::SymInt rows = 0;
    for (const Tensor& input : x_) rows += input.sym_size(0);
    return {Shape{rows, cols}};
  }
  const Tensors weights = unstacked(weights_);
  std::vector<Shape> shapes;
  for (int64_t group = 0; group < groups_; ++group) {
    Shape& shape = shapes.emplace_back(x_[cuts_input_ ? 0 : group].sym_sizes().vec());
    if (cuts_input_ && !cuts_depth_) shape[0] = ranges_[group].size();
    shape.back() = weights[cuts_weight_ ? 0 : group].sym_size(-1);
  }
  return shapes;
}

Grouping::Tensors Grouping::cut(const Tensor& whole, int64_t dim) const {
  Tensors parts;
  for (const kernels::Range range : ranges_)
    parts.push_back(whole.narrow(dim, range.begin, range.size()));
  return parts;
}

Grouping::Tensors Grouping::cut_inputs(const Tensors& like_x) const {
  if (cuts_input_) return cut(like_x[0], cut_dim());
  Tensors parts(like_x.size());
  std::ranges::transform(like_x, parts.begin(), as_rows);
  return parts;
}

Grouping::Tensors Grouping::cut_weights(const Tensors& like_weights) const {
  return cuts_weight_ ? cut(like_weights[0], 0) : unstacked(like_weights);
}

Grouping::Tensors Grouping::cut_results(const Tensors& like_results) const {
  if (joins_results_) return cuts_depth_ ? like_results[0].unbind() : cut(like_results[0], 0);
  Tensors parts(like_results.size());
  std::ranges::transform(like_results, parts.begin(), as_rows);
  return parts;
}

void Grouping::clear_rest(const Tensor& whole, int64_t dim) const {
  if (covered_ < whole.size(dim)) whole.slice(dim, covered_).zero_();
}

void Grouping::clear_rest_of_inputs(const Tensors& like_x) const {
  if (cuts_input_) clear_rest(like_x[0], cut_dim());
}

void Grouping::clear_rest_of_weights(const Tensors& like_weights) const {
  if (cuts_weight_) clear_rest(like_weights[0], 0);
}

void Grouping::clear_rest_of_results(const Tensors& like_results) const {
  if (joins_results_ && !cuts_depth_) clear_rest(like_results[0], 0);
}

std::vector<Tensor> unstacked(const std::vector<Tensor>& tensors) {
  std::vector<Tensor> matrices;
  for (const Tensor& tensor : tensors) {
    std::ranges::copy(tensor.dim() == 3 ? tensor.unbind() : std::vector{tensor},
                      std::back_inserter(matrices));
  }
  return matrices;
}

}  // namespace softnpu::ops
