// Expert parallelism: tokens go to the ranks that hold their experts, and the results come back.
#include <ATen/TensorOperators.h>

#include <numeric>

#include "distributed/communicator.h"
#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/quant/quantization.h"
#include "ops/shared/tensors.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using Integers = std::vector<int64_t>;

// The chip's helper information has this many entries for each row that a rank can receive.
constexpr int64_t kAssistWidth = 128;

Tensor as_tensor(const Integers& values, c10::Device device) {
  Tensor tensor = empty_on(device, {std::ssize(values)}, at::kLong);
  std::ranges::copy(values, tensor.mutable_data_ptr<int64_t>());
  return tensor;
}

int64_t read_count(const Arguments& args, std::string_view name, int64_t least) {
  return expect_between(name, args.integer(name, 0), least, 1 << 20);
}

// What both directions share. It works on fake tensors.
struct Experts {
  explicit Experts(const Arguments& args)
      : ids(args.tensor("expert_ids")),
        ranks(read_count(args, "ep_world_size", 1)),
        count(read_count(args, "moe_expert_num", 1)),
        first_copying(count + read_count(args, "zero_expert_num", 0)),
        first_constant(first_copying + read_count(args, "copy_expert_num", 0)),
        end(first_constant + read_count(args, "const_expert_num", 0)) {
    expect_index_dtype("expert_ids", ids);
    expect_dims("expert_ids", ids, 2);
    expect_dtype("expert_scales", args.tensor("expert_scales"), at::kFloat);
    expect_shape("expert_scales", args.tensor("expert_scales"), ids.sym_sizes());
    TORCH_CHECK(count % ranks == 0,
                "moe_expert_num must be a multiple of ep_world_size, but they are ", count, " and ",
                ranks);
    expect_between("tp_world_size", args.integer("tp_world_size"), 0, 1);
    // The number of shared experts counts only if ranks are set aside for them, which is refused.
    args.accept_hints({"comm_alg", "group_tp", "shared_expert_num"});
    const int64_t given = read_count(args, "global_bs", 0);
    const c10::SymInt tokens = given > 0 ? given : ids.sym_size(0) * ranks;
    capacity = tokens * ids.sym_size(1).min(local());
  }

  int64_t local() const { return count / ranks; }

  Tensor ids;  // [tokens, k]. Those from `count` on are experts that need no other rank.
  int64_t ranks, count, first_copying, first_constant, end;
  c10::SymInt capacity;  // the most rows that a rank can receive
};

// This rank's part in one exchange. A choice is a position in expert_ids.
class Exchange {
 public:
  Exchange(const Arguments& args, const Experts& experts)
      : group_(args.text("group_ep")), experts_(experts) {
    expect_between("ep_world_size", experts.ranks, group_.size(), group_.size());
    expect_between("ep_rank_id", args.integer("ep_rank_id"), group_.rank(), group_.rank());
    ids = experts.ids.to(at::kLong);
    if (const Tensor mask = args.tensor("x_active_mask"); mask.defined()) {
      expect_dtype("x_active_mask", mask, at::kBool);
      expect_dims("x_active_mask", mask, 1, 2);
      expect_shape("x_active_mask", mask, ids.sym_sizes().slice(0, mask.dim()));
      const Tensor is_idle = (mask.dim() == 1 ? mask.unsqueeze(1) : mask).logical_not();
      read_integers("expert_ids", ids.masked_fill(is_idle, 0), 0, experts.end - 1);
      ids = ids.masked_fill(is_idle, experts.end);
    } else {
      read_integers("expert_ids", ids, 0, experts.end - 1);
    }
    ids = ids.flatten();
    sent_counts_ =
        ids.clamp_max(experts.count).bincount({}, experts.count + 1).narrow(0, 0, experts.count);
    sent = ids.argsort(/*stable=*/true, 0).narrow(0, 0, sent_counts_.sum().item<int64_t>());
  }

  // Returns the rows that will come, as [local experts, ranks].
  Tensor announce() const {
    const Integers equal(experts_.ranks, experts_.local());
    return group_.exchange(sent_counts_, equal, equal).view({experts_.ranks, -1}).t();
  }

  // Must come before rows move.
  void expect(const Tensor& counts) {
    const Tensor by_rank = counts.t().contiguous();
    received_rows_ = read_integers("the counts", by_rank.sum(1), 0, INT32_MAX);
    sent_rows_ = read_integers("the counts", sent_counts_.view_as(by_rank).sum(1), 0, INT32_MAX);
    Integers experts;
    const Integers runs = read_integers("the counts", by_rank, 0, INT32_MAX);
    for (int64_t i = 0; i < std::ssize(runs); ++i)
      experts.insert(experts.end(), runs[i], i % experts_.local());
    by_expert_ = as_tensor(experts, counts.device()).argsort(/*stable=*/true, 0);
  }

  // From a row for each of `sent` to this rank's rows, by expert and then by sender.
  Tensor forward(const Tensor& rows) const {
    return group_.exchange(rows, sent_rows_, received_rows_).index_select(0, by_expert_);
  }

  Tensor back(const Tensor& rows) const {
    return group_.exchange(rows.index_select(0, by_expert_.argsort()), received_rows_, sent_rows_);
  }

  Tensor ids;   // of each choice; `end` for one that is masked
  Tensor sent;  // the choices that travel, by expert

 private:
  distributed::Communicator group_;
  const Experts& experts_;
  Tensor sent_counts_;  // [experts]
  Tensor by_expert_;    // the order of the rows as they arrive
  Integers sent_rows_, received_rows_;
};

Results dispatch(const Arguments& args) {
  const Experts experts(args);
  const Tensor x = args.tensor("x");
  expect_floating("x", x);
  expect_dims("x", x, 2);
  expect_shape("x", x, {experts.ids.sym_size(0), x.sym_size(1)});
  const int64_t mode = args.integer("quant_mode");
  TORCH_CHECK_NOT_IMPLEMENTED(mode == 0 || mode == 2, "quant_mode must be 0 or 2, but got ", mode);
  const Tensor smoothing = mode == 2 ? args.tensor("scales") : Tensor();
  expect_floating("scales", smoothing);
  expect_shape("scales", smoothing, {experts.count, x.sym_size(1)});
  const bool is_cumulative =
      expect_between("expert_token_nums_type", args.integer("expert_token_nums_type"), 0, 1) == 0;

  const auto zeros = [&](c10::SymIntArrayRef shape, at::ScalarType dtype) {
    const Tensor tensor = x.new_empty_symint(shape, dtype);
    return args.are_fake() ? tensor : tensor.zero_();
  };
  const Tensor rows =
      zeros({experts.capacity, x.sym_size(1)}, mode == 2 ? at::kChar : x.scalar_type());
  const Tensor row_scales = zeros(experts.capacity, at::kFloat);
  const Tensor row_weights = zeros(experts.capacity, at::kFloat);
  const Tensor totals = zeros({experts.local()}, at::kLong);
  const Tensor ends = zeros({experts.count}, at::kInt);
  const Tensor assist = zeros(
      args.has("comm_alg") ? experts.capacity * kAssistWidth : experts.ids.sym_numel(), at::kInt);
  Results results{rows, row_scales, assist, totals, ends, zeros({1}, at::kInt), row_weights};
  if (args.are_fake()) return results;

  Exchange exchange(args, experts);
  args.refuse_unread();
  const Tensor counts = exchange.announce();
  const auto arriving = counts.sum().item<int64_t>();
  TORCH_CHECK(arriving <= rows.size(0), "this rank receives ", arriving, " rows, but has room for ",
              rows.size(0),
              ". global_bs must cover the largest batch, and a token's experts must differ");
  exchange.expect(counts);
  totals.copy_(is_cumulative ? counts.sum(1).cumsum(0) : counts.sum(1));
  ends.copy_(counts.flatten().cumsum(0));

  const auto send = [&](const Tensor& values, const Tensor& to) {
    to.narrow(0, 0, arriving).copy_(exchange.forward(values));
  };
  Tensor tokens = x.index_select(0, exchange.sent.div(experts.ids.size(1), "floor"));
  if (smoothing.defined())
    tokens = tokens.to(at::kFloat) *
             smoothing.index_select(0, exchange.ids.index_select(0, exchange.sent));
  const Quantized sent = mode == 2 ? quantize_per_token(tokens) : Quantized{tokens};
  send(sent.values, rows);
  if (sent.scale.defined()) send(sent.scale, row_scales);
  if (args.has("expert_scales"))
    send(args.tensor("expert_scales").flatten().index_select(0, exchange.sent), row_weights);
  return results;
}

// What the experts that need no other rank give for each choice, as fp32 [tokens, k, width].
Tensor local_results(const Arguments& args, const Experts& experts, const Tensor& ids,
                     int64_t width) {
  const auto read = [&](std::string_view name, int64_t rows) {
    const Tensor tensor = args[name].toTensor();
    expect_floating(name, tensor);
    expect_shape(name, tensor, {rows, width});
    return tensor.to(at::kFloat);
  };
  Tensor results = ids.new_zeros({ids.size(0), ids.size(1), width}, at::kFloat);
  if (experts.end == experts.first_copying) {
    args.accept_hints({"ori_x"});
    return results;
  }
  const Tensor x = read("ori_x", ids.size(0)).unsqueeze(1);
  const auto is_among = [&](int64_t begin, int64_t end) {
    return ((ids >= begin) & (ids < end)).unsqueeze(2);
  };
  results = x.where(is_among(experts.first_copying, experts.first_constant), results);
  const int64_t constants = experts.end - experts.first_constant;
  if (constants == 0) return results;
  const Tensor own = (ids - experts.first_constant).clamp(0, constants - 1);
  const auto parameter = [&](std::string_view name) { return read(name, constants).index({own}); };
  const Tensor mixed = parameter("const_expert_alpha_1") * x +
                       parameter("const_expert_alpha_2") * parameter("const_expert_v");
  return mixed.where(is_among(experts.first_constant, experts.end), results);
}

Results combine(const Arguments& args) {
  const Experts experts(args);
  const Tensor rows = args.tensor("expand_x");
  const Tensor ends = args.tensor("ep_send_counts");
  expect_floating("expand_x", rows);
  expect_dims("expand_x", rows, 2);
  expect_shape("ep_send_counts", ends, {experts.count});
  // The route follows from expert_ids and the counts, and the weights are applied on arrival.
  args.accept_hints({"assist_info_for_combine", "expand_idx", "tp_send_counts", "expand_scales"});
  const Tensor out = rows.new_empty_symint({experts.ids.sym_size(0), rows.sym_size(1)});
  if (args.are_fake()) return {out};

  Integers counts = read_integers("ep_send_counts", ends, 0, rows.size(0));
  TORCH_CHECK(std::ranges::is_sorted(counts), "ep_send_counts must not decrease");
  const int64_t leaving = counts.back();
  std::adjacent_difference(counts.begin(), counts.end(), counts.begin());
  Exchange exchange(args, experts);
  exchange.expect(as_tensor(counts, rows.device()).view({experts.local(), experts.ranks}));
  const Tensor results =
      local_results(args, experts, exchange.ids.view_as(experts.ids), rows.size(1)).contiguous();
  const Tensor shared = args.tensor("shared_expert_x");
  expect_floating("shared_expert_x", shared);
  expect_dims("shared_expert_x", shared, 2, 3);
  if (shared.defined()) expect_shape("shared_expert_x", shared.flatten(0, -2), out.sym_sizes());
  args.refuse_unread();

  results.flatten(0, 1).index_copy_(0, exchange.sent,
                                    exchange.back(rows.narrow(0, 0, leaving)).to(at::kFloat));
  // The weights of masked choices may be anything.
  const Tensor weights =
      args.tensor("expert_scales").masked_fill(exchange.ids.view_as(experts.ids) == experts.end, 0);
  const Tensor sum = (results * weights.unsqueeze(2)).sum(1);
  return {out.copy_(shared.defined() ? sum + shared.flatten(0, -2) : sum)};
}

const std::string kGroup =
    "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *, ";
const std::string kSharing =
    "str group_tp='', int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int "
    "shared_expert_num=1, int shared_expert_rank_num=0, ";
const std::string kSpecialExperts =
    ", str comm_alg='', int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0";
const std::string kDispatch =
    "(Tensor x, Tensor expert_ids, " + kGroup +
    "Tensor? scales=None, Tensor? x_active_mask=None, Tensor? expert_scales=None, ";
const std::string kDispatchModes =
    kSharing + "int quant_mode=0, int global_bs=0, int expert_token_nums_type=1";
const std::string kDispatched = ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)";
const std::string kCombine = ", Tensor ep_send_counts, Tensor expert_scales, " + kGroup +
                             "Tensor? tp_send_counts=None, Tensor? x_active_mask=None, ";

const Registration registration{
    {.schema = "npu_moe_distribute_dispatch" + kDispatch + kDispatchModes + kDispatched,
     .body = dispatch},
    {.schema = "npu_moe_distribute_dispatch_v2" + kDispatch +
               "Tensor? elastic_info=None, Tensor? performance_info=None, " + kDispatchModes +
               kSpecialExperts + ", int? y_dtype=None, int? x_dtype=None, int? scales_dtype=None" +
               kDispatched,
     .body = dispatch,
     .notes = "The counts have A3's shape. The third result, which is only for combining, and rows "
              "that did not arrive are zeros"},
    {.schema = "npu_moe_distribute_combine(Tensor expand_x, Tensor expert_ids, Tensor expand_idx" +
               kCombine +
               "Tensor? activation_scale=None, Tensor? weight_scale=None, Tensor? group_list=None, "
               "Tensor? expand_scales=None, Tensor? shared_expert_x=None, " +
               kSharing +
               "int global_bs=0, int out_dtype=0, int comm_quant_mode=0, int group_list_type=0) -> "
               "Tensor",
     .body = combine},
    {.schema =
         "npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids, Tensor "
         "assist_info_for_combine" +
         kCombine +
         "Tensor? expand_scales=None, Tensor? shared_expert_x=None, Tensor? elastic_info=None, "
         "Tensor? ori_x=None, Tensor? const_expert_alpha_1=None, Tensor? "
         "const_expert_alpha_2=None, Tensor? const_expert_v=None, Tensor? performance_info=None, " +
         kSharing + "int global_bs=0, int comm_quant_mode=0" + kSpecialExperts + ") -> Tensor",
     .body = combine,
     .notes = "Zero, copying and constant experts too"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
