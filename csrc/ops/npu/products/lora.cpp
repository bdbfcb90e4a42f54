// The two halves of a LoRA, in which each token has its own adapter. They are vllm-ascend's private
// operators, whose meaning is that of Punica's kernels of the same names.
#include <ATen/TensorOperators.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// Calls write(rows, product) for each run of tokens that have one adapter. A token whose adapter
// is negative has none. The product is x[rows] @ weight[adapter].T, in fp32.
void for_each_run(const Arguments& args, int64_t columns,
                  c10::function_ref<void(const Tensor&, const Tensor&)> write, int64_t offset) {
  const Tensor x = args.tensor("x");
  const Tensor y = args.tensor("y");
  for (const char* name : {"x", "weight", "y"}) expect_floating(name, args.tensor(name));
  expect_dims("x", x, 2);
  expect_dims("y", y, 2);
  expect_dims("weight", args.tensor("weight"), 3, 4);
  const Tensor weights = args.tensor("weight").flatten(0, -3);
  expect_shape("weight", weights, {args.tensor("weight").size(0), columns, x.size(1)});
  expect_shape("y", y, {x.size(0), y.size(1)});
  expect_between("the last column of y that is written", offset + columns, 0, y.size(1));
  expect_writable("y", y);

  auto adapters = read_integers("indices", args.tensor("indices"), -1, weights.size(0) - 1);
  std::vector<int64_t> ends;
  if (args.has("seq_len")) {
    // In a graph the lengths are those of the largest batch, and the rows end first.
    for (const int64_t length : read_integers("seq_len", args.tensor("seq_len"), 0, INT32_MAX))
      ends.push_back(std::min((ends.empty() ? 0 : ends.back()) + length, x.size(0)));
  } else {
    for (int64_t token = 1; token <= x.size(0); ++token) ends.push_back(token);
  }
  TORCH_CHECK(adapters.size() >= ends.size(), "indices must have ", ends.size(),
              " entries, but has ", adapters.size());
  for (int64_t i = 0, begin = 0; i < std::ssize(ends); ++i) {
    if (i + 1 < std::ssize(ends) && adapters[i + 1] == adapters[i]) continue;
    if (adapters[i] >= 0) {
      const Tensor product =
          x.slice(0, begin, ends[i]).to(at::kFloat).mm(weights[adapters[i]].to(at::kFloat).t());
      write(y.slice(0, begin, ends[i]).narrow(1, offset, columns), product);
    }
    begin = ends[i];
  }
}

Results shrink(const Arguments& args) {
  if (args.are_fake()) return {};
  const double scale = args.real("scale");
  for_each_run(
      args, args.tensor("y").size(-1),
      [&](const Tensor& rows, const Tensor& product) { rows.copy_(product * scale); }, 0);
  return {};
}

Results expand(const Arguments& args) {
  if (args.are_fake()) return {};
  const auto count = [&](std::string_view name) {
    return expect_between(name, args.integer(name), 0, INT32_MAX);
  };
  for_each_run(
      args, count("slice_size"),
      [](const Tensor& rows, const Tensor& product) { rows.copy_(rows + product); },
      count("slice_offset"));
  return {};
}

const std::string kByToken = "(Tensor x, Tensor weight, Tensor indices, Tensor(a!) y, ";
const std::string kBySequence =
    "(Tensor x, Tensor weight, Tensor indices, Tensor seq_len, Tensor(a!) y, ";

const Registration registration{
    {.schema = "bgmv_shrink" + kByToken + "float scale) -> ()",
     .body = shrink,
     .namespaces = {"_C_ascend"}},
    {.schema = "sgmv_shrink" + kBySequence + "float scale) -> ()",
     .body = shrink,
     .namespaces = {"_C_ascend"}},
    {.schema = "bgmv_expand" + kByToken + "int slice_offset, int slice_size) -> ()",
     .body = expand,
     .namespaces = {"_C_ascend"}},
    {.schema = "sgmv_expand" + kBySequence + "int slice_offset, int slice_size) -> ()",
     .body = expand,
     .namespaces = {"_C_ascend"}},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
