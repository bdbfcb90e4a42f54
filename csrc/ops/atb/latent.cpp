// Latent attention (MLA) as Ascend's transformer library has it, under torch_npu.atb.
#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/attention/cache.h"
#include "ops/npu/attention/update.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// The first choice is the default.
size_t read_choice(const Arguments& args, std::string_view name,
                   std::initializer_list<std::string_view> choices) {
  return expect_one_of(name, args.text(name, *choices.begin()), choices);
}

Tensor heads_of(const Arguments& args, std::string_view layout, std::string_view name,
                std::string_view heads) {
  return Layout(layout).view(name, args.tensor(name),
                             expect_between(heads, args.integer(heads), 1, INT32_MAX));
}

// One new token for each sequence.
Results decode(const Arguments& args) {
  read_choice(args, "mask_type", {"undefined"});
  read_choice(args, "calc_type", {"calc_type_undefined"});
  read_choice(args, "cache_mode", {"krope_ctkv"});
  AttentionProblem problem{.query = heads_of(args, "TND", "q_nope", "q_headnum"),
                           .key = heads_of(args, "BSND", "ctkv", "kv_headnum"),
                           .scale = args.real("qk_scale"),
                           .paged = true};
  const Tensor out =
      Layout("TND").empty(problem.query, problem.key.sym_size(3), problem.query.scalar_type());
  if (args.are_fake()) return {out};
  const int64_t tokens = problem.query.size(2);
  problem.set_sequences(
      packed_ranges("q_nope", std::vector<int64_t>(tokens, 1), Lengths::each, tokens),
      problem.read_pages(args.tensor("block_tables"), "context_lens", args.integers("context_lens"),
                         tokens),
      /*packed=*/true);
  const UsedPages used(problem);
  problem.value = problem.key = used.of("ctkv", problem.key);
  problem.append_rope(heads_of(args, "TND", "q_rope", "q_headnum"),
                      used.of("k_rope", heads_of(args, "BSND", "k_rope", "kv_headnum")));
  problem.attend(Layout("TND").view("output", out, -1));
  return {out};
}

// Attention to one more part of the keys, joined with the result for the earlier parts.
Results ring(const Arguments& args) {
  // The chip reads the triangle out of `mask`.
  args.accept_hints({"mask", "kernel_type"});
  read_choice(args, "input_layout", {"type_bsnd"});
  const bool is_causal = read_choice(args, "mask_type", {"no_mask", "mask_type_triu"}) == 1;
  const bool is_first =
      read_choice(args, "calc_type", {"calc_type_default", "calc_type_first_ring"}) == 1;
  AttentionProblem problem{.query = heads_of(args, "TND", "q_nope", "head_num"),
                           .key = heads_of(args, "TND", "k_nope", "kv_head_num"),
                           .value = heads_of(args, "TND", "value", "kv_head_num"),
                           .scale = args.real("qk_scale")};
  const Tensor out =
      Layout("TND").empty(problem.query, problem.value.sym_size(3), problem.query.scalar_type());
  const Tensor log_sum = out.new_empty_symint({out.sym_size(1), out.sym_size(0)}, at::kFloat);
  if (args.are_fake()) return {out, log_sum};

  problem.append_rope(heads_of(args, "TND", "q_rope", "head_num"),
                      heads_of(args, "TND", "k_rope", "kv_head_num"));
  if (is_causal) problem.band = {.after = 0, .aligns_ends = true};
  const Tensor lengths = args.tensor("seqlen");
  TORCH_CHECK(lengths.dim() == 1 || (lengths.dim() == 2 && lengths.size(0) == 2),
              "seqlen must have shape [batch] or [2, batch], but has ", lengths.sizes());
  const auto ranges = [&](int64_t row, const Tensor& tokens) {
    return packed_ranges(
        "seqlen",
        read_integers("seqlen", lengths.dim() == 1 ? lengths : lengths[row], 0, INT32_MAX),
        Lengths::each, tokens.size(2));
  };
  problem.set_sequences(ranges(0, problem.query), ranges(1, problem.key), /*packed=*/true);
  PartialAttention whole{.out = out.new_empty(out.sizes(), at::kFloat)};
  whole.log_sum =
      problem.attend(Layout("TND").view("output", whole.out, -1)).log_sum().view_as(log_sum).t();
  if (!is_first) {
    const Tensor earlier = args["pre_out"].toTensor();
    const Tensor earlier_sum = args["prev_lse"].toTensor();
    expect_alike("pre_out", earlier, out);
    expect_alike("prev_lse", earlier_sum, log_sum);
    whole = join_attention({whole.out, earlier.to(at::kFloat)}, {whole.log_sum, earlier_sum.t()});
  }
  return {out.copy_(whole.out), log_sum.copy_(whole.log_sum.t())};
}

const Registration registration{
    {.schema = "npu_multi_head_latent_attention(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor "
               "k_rope, Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, "
               "int kv_headnum, *, Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? "
               "qk_descale=None, Tensor? pv_descale=None, str? mask_type=None, str? "
               "calc_type=None, str? cache_mode=None) -> Tensor",
     .body = decode,
     .effects = {.partial = {"ctkv", "k_rope", "block_tables"}},
     .namespaces = {"atb"}},
    {.schema = "npu_ring_mla(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor "
               "value, Tensor mask, Tensor seqlen, int head_num, int kv_head_num, *, Tensor? "
               "pre_out=None, Tensor? prev_lse=None, float qk_scale=1, str? kernel_type=None, str? "
               "mask_type=None, str? input_layout=None, str? calc_type=None) -> (Tensor, Tensor)",
     .body = ring,
     .host_tensors = {"seqlen"},
     .namespaces = {"atb"}},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
