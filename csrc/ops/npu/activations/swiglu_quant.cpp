// SwiGLU, smoothed for each group of rows and then quantised.
#include <ATen/ops/cat.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/quant/quantization.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// Which row of a table of parameters each row of the activations takes.
class RowGroups {
 public:
  RowGroups(const Arguments& args, const Tensor& rows) : width_(rows.sym_size(1)) {
    const int64_t kind = expect_between("group_list_type", args.integer("group_list_type"), 0, 1);
    const Tensor list = args.tensor("group_index");
    if (!list.defined()) return;
    expect_dims("group_index", list, 1);
    count_ = list.sym_size(0);
    if (args.are_fake()) {
      of_row_ = rows.new_empty_symint({rows.sym_size(0)}, at::kLong);
      return;
    }
    const std::vector<int64_t> ends = read_group_ends(
        "group_index", list, kind == 0 ? GroupList::cumulative : GroupList::counts, rows.size(0));
    of_row_ = group_of_each_row(ends, rows.size(0), rows.device());
  }

  // From [groups] or [groups, width]. Rows after the last group get `neutral`.
  Tensor spread(std::string_view name, const Tensor& table, double neutral) const {
    expect_floating(name, table);
    expect_dims(name, table, 1, 2);
    const bool per_group = table.dim() == 1;
    if (!of_row_.defined() && per_group && table.sym_size(0) == width_) return table;
    expect_shape(name, table, c10::SymIntArrayRef({count_, width_}).slice(0, table.dim()));
    Tensor rows = per_group ? table.unsqueeze(1) : table;
    if (!of_row_.defined()) return rows;
    return at::cat({rows, rows.new_full_symint({1, rows.sym_size(1)}, neutral)})
        .index_select(0, of_row_);
  }

 private:
  c10::SymInt width_;
  c10::SymInt count_ = 1;
  Tensor of_row_;
};

// Here int4 comes two to an int8, the first in the low bits.
Tensor round_to_nibbles(const Tensor& values) {
  TORCH_CHECK(values.sym_size(1) % 2 == 0, "for int4 the last size of x must be a multiple of 4, ",
              "but is ", values.sym_size(1) * 2);
  const Tensor pairs =
      round_to(values.clamp(-8, 7), at::kChar).unflatten_symint(1, {values.sym_size(1) / 2, 2});
  return pairs.select(2, 0).bitwise_and(15).add(pairs.select(2, 1), 16).contiguous();
}

Results swiglu_quant(const Arguments& args) {
  const Tensor x = args.tensor("x");
  expect_floating("x", x);
  expect_dims("x", x, 2, 8);
  const c10::SymInt width = x.sym_size(-1) / 2;
  TORCH_CHECK(width > 0 && x.sym_size(-1) % 2 == 0,
              "x must have an even last size above 0, but has shape ", x.sym_sizes());
  const bool dynamic = expect_between("quant_mode", args.integer("quant_mode"), 0, 1) == 1;
  const bool int4 = read_dtype(args, "dst_type", at::kChar, {at::kChar, kInt4}) == kInt4;

  const Tensor wide = x.to(at::kFloat).flatten(0, -2);
  const Tensor gate_first = args.flag("activate_left") ? wide : wide.roll_symint({width}, 1);
  Tensor y = call("npu::npu_swiglu", {gate_first})[0].toTensor();
  const RowGroups groups(args, y);
  if (args.has("smooth_scales"))
    y.mul_(groups.spread("smooth_scales", args.tensor("smooth_scales"), 1));

  // Unlike the other operators' scales, this one is what the values were multiplied by.
  Tensor scale;
  if (dynamic) {
    args.accept_hints({"offsets"});
    scale = y.abs().amax(1).reciprocal_().mul_(int4 ? 7 : 127);
    y.mul_(scale.unsqueeze(1));
  } else {
    scale = y.new_zeros_symint({y.sym_size(0)});
    if (args.has("offsets")) y.add_(groups.spread("offsets", args.tensor("offsets"), 0));
  }
  const c10::SymIntArrayRef tokens = x.sym_sizes().slice(0, x.dim() - 1);
  const Tensor values = int4 ? round_to_nibbles(y) : round_to(y, at::kChar);
  return {values.unflatten_symint(0, tokens), scale.view_symint(tokens)};
}

const Registration registration{
    {.schema = "npu_swiglu_quant(Tensor x, *, Tensor? smooth_scales=None, Tensor? offsets=None, "
               "Tensor? group_index=None, bool activate_left=False, int quant_mode=0, "
               "int group_list_type=0, ScalarType? dst_type=None) -> (Tensor, Tensor)",
     .body = swiglu_quant,
     .notes = "`offsets` counts in static mode only, where the returned scale is zeros. The "
              "dynamic scale is the multiplier, 127 or 7 over the row's largest magnitude. int4 "
              "comes two to an int8. Rows after the last group are not smoothed"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
