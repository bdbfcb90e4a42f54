// Attention for inference: npu_fused_infer_attention_score, and its two halves for prompts and for
// decoding.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/attention/cache.h"
#include "ops/npu/quant/quantization.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// One number, which may be encoded.
double read_scale(const Arguments& args, std::string_view name) {
  const Tensor scale = args[name].toTensor();
  TORCH_CHECK(scale.numel() == 1, name, " must have one element, but has shape ", scale.sizes());
  return decode_scale(scale).item<double>();
}

class InferenceAttention {
 public:
  explicit InferenceAttention(const Arguments& args)
      : args_(args),
        layout_(input_letters()),
        out_layout_(output_letters()),
        cache_(args, layout_) {
    args.accept_hints({"inner_precise"});
    problem_.query = layout_.view("query", args.tensor("query"), cache_.query_heads());
    expect_dtype("query", problem_.query, {at::kFloat, at::kHalf, at::kBFloat16, at::kChar});
    TORCH_CHECK_NOT_IMPLEMENTED(problem_.query.is_floating_point() || !args.has("num_query_heads"),
                                "an int8 query, with dequant_scale_query, is not supported");
    problem_.scale = args.real(args.name_among({"scale", "scale_value", "softmax_scale"}));
    wants_log_sum_ = args.flag(args.name_among({"softmax_lse_flag", "return_softmax_lse"}), false);
  }

  // Reads and checks all that needs data.
  void prepare() {
    const bool full_int8 = problem_.query.scalar_type() == at::kChar;
    std::vector<Range> queries = query_ranges();
    std::vector<Range> keys = cache_.load(problem_, std::ssize(queries), full_int8);
    if (full_int8) {
      // The weights are not rounded to int8, as they are on the chip, so their scale only passes
      // on.
      problem_.scale *= read_scale(args_, args_.name_among({"dequant_scale1", "deq_scale1"}));
      problem_.query = problem_.query.to(at::kFloat);
      out_scale_ = read_scale(args_, "quant_scale1") *
                   read_scale(args_, args_.name_among({"dequant_scale2", "deq_scale2"}));
    }
    if (const Tensor sinks = args_.tensor("learnable_sink"); sinks.defined()) {
      expect_floating("learnable_sink", sinks);
      problem_.sinks = sinks.to(at::kFloat);
    }
    problem_.check_shapes();
    problem_.append_rope(
        layout_.view("query_rope", args_.tensor("query_rope"), cache_.query_heads()),
        cache_.key_rope());
    if (!layout_.is_packed() && !problem_.paged) {
      move_to_end("query_padding_size", problem_.query.size(2), queries);
      move_to_end("kv_padding_size", problem_.key.size(2), keys);
      if (!problem_.bias_form.absolute) prepend_shared_prefix(keys);
    }
    problem_.set_sequences(queries, keys, layout_.is_packed());
    read_biases();
  }

  Results run() {
    const std::string_view scale = args_.name_among({"quant_scale2", "quant_scale_out"});
    const std::string_view offset = args_.name_among({"quant_offset2", "quant_offset_out"});
    const bool quantizes = args_.has(scale);
    const at::ScalarType given = problem_.query.scalar_type();
    const at::ScalarType dtype = quantizes ? at::kChar : (given == at::kChar ? at::kHalf : given);
    read_dtype(args_, "out_dtype", dtype, {dtype});
    const Layout log_sum_layout(layout_.is_packed() ? "TND" : "BNSD");
    Tensor out = out_layout_.empty(problem_.query, cache_.value_width(), dtype);
    Tensor log_sum = wants_log_sum_ ? log_sum_layout.empty(problem_.query, 1, at::kFloat)
                                    : at::zeros({1}, out.options().dtype(at::kFloat));
    if (args_.are_fake()) return {out, log_sum};

    prepare();
    const Tensor target = out_layout_.view("out", out, cache_.query_heads());
    const bool is_final = !quantizes && out_scale_ == 1;
    Tensor result =
        is_final ? target : at::empty(target.sizes(), target.options().dtype(at::kFloat));
    const SoftmaxStatistics statistics = problem_.attend(result);
    if (wants_log_sum_) log_sum = log_sum_layout.arrange(statistics.log_sum());
    if (is_final) return {out, log_sum};
    result.mul_(out_scale_);
    const auto parameter = [&](std::string_view name) {
      return by_channel(name, args_.tensor(name), result.size(1), result.size(3));
    };
    if (quantizes)
      result = quantize(result, Scaling::multiply, parameter(scale), parameter(offset));
    target.copy_(result);
    return {out, log_sum};
  }

 private:
  // Such as "BNSD_BSND", where the result has the second layout.
  std::string_view input_letters() const {
    const std::string_view both = args_.text("input_layout");
    expect_one_of("input_layout", both,
                  {"BSH", "BSND", "BNSD", "NSD", "TND", "NTD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD",
                   "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"});
    return both.substr(0, both.find('_'));
  }
  std::string_view output_letters() const {
    const std::string_view both = args_.text("input_layout");
    return both.substr(both.find('_') + 1);
  }

  bool is_decoding() const { return !layout_.is_packed() && problem_.query.size(2) == 1; }

  std::vector<Range> query_ranges() const {
    const Tensor& query = problem_.query;
    const std::string_view name = args_.name_among({"actual_seq_lengths", "actual_seq_qlen"});
    const std::vector<int64_t> lengths = args_.integers(name);
    if (layout_.is_packed())
      return packed_ranges(name, lengths, Lengths::cumulative, query.size(2));
    // In decoding, the chip takes no notice of them.
    return leading_ranges(name, is_decoding() ? std::vector<int64_t>() : lengths, query.size(0),
                          query.size(2));
  }

  // With padding on the left, each sequence ends this many rows before its batch entry does.
  void move_to_end(std::string_view name, int64_t rows, std::vector<Range>& ranges) {
    if (!args_.has(name)) return;
    const std::vector<int64_t> padding = read_integers(name, args_.tensor(name), INT64_MIN, rows);
    TORCH_CHECK(padding.size() == 1, name, " must have one element, but has ", padding.size());
    const int64_t end = rows - std::max<int64_t>(padding[0], 0);
    for (Range& range : ranges) {
      TORCH_CHECK(range.size() <= end, name, " of ", padding[0], " leaves no room for ",
                  range.size(), " of ", rows, " rows");
      range = {end - range.size(), end};
    }
    problem_.bias_form.absolute = true;
  }

  void prepend_shared_prefix(std::vector<Range>& keys) {
    if (!args_.has("key_shared_prefix") && !args_.has("value_shared_prefix")) return;
    const std::vector<int64_t> lengths = args_.integers("actual_shared_prefix_len");
    int64_t length = -1;
    const auto prepend = [&](std::string_view name, const Tensor& own) {
      const Tensor prefix = layout_.view(name, args_[name].toTensor(), own.size(1));
      expect_floating(name, prefix);
      expect_shape(name, prefix, {1, own.size(1), prefix.size(2), own.size(3)});
      if (length < 0)
        length = leading_ranges("actual_shared_prefix_len", lengths, 1, prefix.size(2))[0].end;
      return at::cat({prefix.narrow(2, 0, length).expand({own.size(0), -1, -1, -1}), own}, 2);
    };
    problem_.key = prepend("key_shared_prefix", problem_.key);
    problem_.value = prepend("value_shared_prefix", problem_.value);
    for (Range& range : keys) range.end += length;
  }

  void read_biases() {
    if (args_.has("pse_shift")) problem_.add_bias("pse_shift", args_.tensor("pse_shift"));
    constexpr int64_t kUnlimited = kernels::Band::kUnlimited;
    Tensor mask = args_.tensor("atten_mask");
    const int64_t mode = args_.integer("sparse_mode", 0);
    int64_t before = args_.integer("pre_tokens", kUnlimited);
    int64_t after = args_.integer("next_tokens", kUnlimited);
    if (mode == 0 && (is_decoding() || problem_.bias_form.absolute)) before = after = kUnlimited;
    // In decoding, a matrix has a row for each sequence.
    if (mode <= 1 && is_decoding() && mask.defined() && mask.dim() == 2) mask = mask.unsqueeze(1);
    TORCH_CHECK(mask.defined() || mode < 1 || mode > 4 || is_decoding(), "sparse_mode ", mode,
                " needs an atten_mask");
    problem_.apply_mask(mask, mode, before, after);
  }

  const Arguments& args_;
  Layout layout_;
  Layout out_layout_;
  KeyValueCache cache_;
  AttentionProblem problem_;
  double out_scale_ = 1;
  bool wants_log_sum_ = false;
};

Results with_log_sum(const Arguments& args) { return InferenceAttention(args).run(); }
Results without_log_sum(const Arguments& args) { return {InferenceAttention(args).run()[0]}; }

// The kernel keeps its own scratch memory.
Results workspace(const Arguments& args) {
  InferenceAttention call(args);
  args.accept_hints(
      {"quant_scale2", "quant_offset2", "quant_scale_out", "quant_offset_out", "out_dtype"});
  if (!args.are_fake()) call.prepare();
  return {at::empty({0}, args.tensor("query").options().dtype(at::kByte))};
}

// A cache is read only as far as the lengths and the table say.
const core::Effects kInferenceEffects{
    .partial = {"key", "value", "key_rope", "block_table", "key_antiquant_scale",
                "key_antiquant_offset", "value_antiquant_scale", "value_antiquant_offset"},
    .updatable = {"actual_seq_lengths", "actual_seq_lengths_kv", "actual_shared_prefix_len"}};

const core::Effects kInferenceEffectsV2{
    .partial = {"key", "value", "key_rope", "block_table", "dequant_scale_key",
                "dequant_offset_key", "dequant_scale_value", "dequant_offset_value"},
    .updatable = {"actual_seq_qlen", "actual_seq_kvlen"}};

const std::string kArguments =
    "(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None, "
    "SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, Tensor? "
    "dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? "
    "quant_scale2=None, Tensor? quant_offset2=None, Tensor? antiquant_scale=None, Tensor? "
    "antiquant_offset=None, Tensor? key_antiquant_scale=None, Tensor? key_antiquant_offset=None, "
    "Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None, Tensor? "
    "block_table=None, Tensor? query_padding_size=None, Tensor? kv_padding_size=None, Tensor? "
    "key_shared_prefix=None, Tensor? value_shared_prefix=None, SymInt[]? "
    "actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None, Tensor? "
    "key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0, int pre_tokens=2147483647, "
    "int next_tokens=2147483647, str input_layout='BSH', int num_key_value_heads=0, int "
    "sparse_mode=0, int inner_precise=0, int block_size=0, int antiquant_mode=0, int "
    "key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False";
const std::string kArgumentsV2 =
    "(Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None, SymInt[]? "
    "actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None, Tensor? "
    "dequant_scale_key=None, Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None, "
    "Tensor? dequant_offset_value=None, Tensor? dequant_scale_key_rope=None, Tensor? "
    "quant_scale_out=None, Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? "
    "learnable_sink=None, int num_query_heads=1, int num_key_value_heads=0, float "
    "softmax_scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str "
    "input_layout='BSH', int sparse_mode=0, int block_size=0, int query_quant_mode=0, int "
    "key_quant_mode=0, int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False, "
    "int? query_dtype=None, int? key_dtype=None, int? value_dtype=None, int? "
    "query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None, int? "
    "value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, int? "
    "dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None, int? "
    "dequant_scale_key_rope_dtype=None, int? out_dtype=None";
const std::string kIntoOut = ", Tensor? workspace=None, Tensor(a!)[] out) -> (Tensor, Tensor)";

const Registration registration{
    {.schema = "npu_fused_infer_attention_score" + kArguments + ") -> (Tensor, Tensor)",
     .body = with_log_sum,
     .effects = kInferenceEffects,
     .notes = "Block tables, int8 and int4 caches in every antiquant mode, shared prefixes, left "
              "padding and an int8 result. With an int8 query, the weights are not rounded to "
              "int8. `block_size` counts only beside `block_table`"},
    {.schema = "npu_fused_infer_attention_score.out" + kArguments + kIntoOut,
     .body = into_out<with_log_sum>,
     .effects = kInferenceEffects},
    {.schema = "_npu_fused_infer_attention_score_get_max_workspace" + kArguments + ") -> Tensor",
     .body = workspace,
     .effects = {.work = core::Work::metadata},
     .notes = "Checks its arguments, and returns an empty tensor"},
    {.schema = "npu_fused_infer_attention_score_v2" + kArgumentsV2 + ") -> (Tensor, Tensor)",
     .body = with_log_sum,
     .effects = kInferenceEffectsV2,
     .notes = "The same with sinks. No int8 query"},
    {.schema = "npu_fused_infer_attention_score_v2.out" + kArgumentsV2 + kIntoOut,
     .body = into_out<with_log_sum>,
     .effects = kInferenceEffectsV2},
    {.schema =
         "_npu_fused_infer_attention_score_v2_get_max_workspace" + kArgumentsV2 + ") -> Tensor",
     .body = workspace,
     .effects = {.work = core::Work::metadata},
     .notes = "Checks its arguments, and returns an empty tensor"},
    {.schema = "npu_prompt_flash_attention(Tensor query, Tensor key, Tensor value, *, Tensor? "
               "padding_mask=None, Tensor? atten_mask=None, Tensor? pse_shift=None, int[]? "
               "actual_seq_lengths=None, Tensor? deq_scale1=None, Tensor? quant_scale1=None, "
               "Tensor? deq_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, "
               "int num_heads=1, float scale_value=1.0, int pre_tokens=2147483647, int "
               "next_tokens=0, str input_layout='BSH', int num_key_value_heads=0, int[]? "
               "actual_seq_lengths_kv=None, int sparse_mode=0) -> Tensor",
     .body = without_log_sum},
    {.schema = "npu_incre_flash_attention(Tensor query, Tensor key, Tensor value, *, Tensor? "
               "padding_mask=None, Tensor? atten_mask=None, Tensor? pse_shift=None, SymInt[]? "
               "actual_seq_lengths=None, Tensor? antiquant_scale=None, Tensor? "
               "antiquant_offset=None, Tensor? block_table=None, Tensor? dequant_scale1=None, "
               "Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, "
               "Tensor? quant_offset2=None, Tensor? kv_padding_size=None, int num_heads=1, float "
               "scale_value=1.0, str input_layout='BSH', int num_key_value_heads=0, int "
               "block_size=0, int inner_precise=1) -> Tensor",
     .body = without_log_sum,
     .effects = {.partial = {"key", "value", "block_table"}}},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
