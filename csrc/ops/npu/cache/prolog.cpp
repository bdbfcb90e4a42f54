// All that latent attention (MLA) does before it attends: from hidden states to absorbed queries,
// and to new rows of the two caches.
#include <ATen/TensorOperators.h>

#include <numeric>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/attention/problem.h"
#include "ops/npu/cache/slots.h"
#include "ops/npu/products/product.h"
#include "ops/npu/quant/quantization.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// The operands that are int8: none, only weight_uq_qr, or token_x and all but weight_uk.
enum class Quantization : uint8_t { none, partial, full };

Quantization read_quantization(const Arguments& args) {
  const int64_t mode = args.integer("weight_quant_mode");
  TORCH_CHECK_NOT_IMPLEMENTED(mode >= 0 && mode <= 2,
                              "weight_quant_mode must be 0, 1 or 2, but got ", mode);
  const at::ScalarType dtype = args.tensor("weight_uk").scalar_type();
  expect_floating("weight_uk", args.tensor("weight_uk"));
  expect_dtype("weight_uq_qr", args.tensor("weight_uq_qr"), mode >= 1 ? at::kChar : dtype);
  for (const char* name : {"token_x", "weight_dq", "weight_dkv_kr"})
    expect_dtype(name, args.tensor(name), mode == 2 ? at::kChar : dtype);
  return static_cast<Quantization>(mode);
}

// fp32 [tokens, columns]. `x.scale` is defined if x is int8.
Tensor project(const Arguments& args, const Quantized& x, const std::string& role,
               int64_t columns) {
  Projection layer{.weight = args.tensor("weight_" + role)};
  expect_shape("weight_" + role, layer.weight, {x.values.size(1), columns});
  const std::string scale = "dequant_scale_w_" + role;
  if (x.scale.defined()) layer.set_scale(scale, args[scale].toTensor());
  Tensor out = x.values.new_empty({x.values.size(0), columns}, at::kFloat);
  multiply(std::array{Product{x.values, layer, out, x.scale}});
  return out;
}

Tensor normalize(const Arguments& args, const Tensor& x, const std::string& role) {
  const Tensor gamma = args.tensor("rmsnorm_gamma_" + role).to(at::kFloat);
  return call("npu::npu_rms_norm", {x, gamma, args["rmsnorm_epsilon_" + role]})[0].toTensor();
}

// Of [tokens, heads, width].
Tensor rotate(const Arguments& args, const Tensor& x) {
  const auto table = [&](std::string_view name) {
    return args.tensor(name).to(at::kFloat).reshape({x.size(0), 1, 1, x.size(2)});
  };
  return call("npu::npu_interleave_rope", {x.unsqueeze(2), table("rope_cos"), table("rope_sin")})[0]
      .toTensor()
      .squeeze(2);
}

// Each sequence starts a block of its own, and `cache_index` lists the blocks.
std::vector<int64_t> slots_by_block(const Arguments& args, int64_t blocks, int64_t block_size) {
  const Tensor x = args.tensor("token_x");
  std::vector<Range> sequences(x.size(0), {0, x.size(1)});
  if (const char* name = "actual_seq_len"; x.dim() == 2)
    sequences = packed_ranges(name, read_integers(name, args[name].toTensor(), 0, x.size(0)),
                              Lengths::cumulative, x.size(0));
  const auto chosen = read_integers("cache_index", args["cache_index"].toTensor(), 0, blocks - 1);
  std::vector<int64_t> slots;
  int64_t block = -1;
  for (const Range sequence : sequences) {
    for (int64_t token = 0; token < sequence.size(); ++token) {
      block += token % block_size == 0 ? 1 : 0;
      TORCH_CHECK(block < std::ssize(chosen), "cache_index has too few blocks for the tokens");
      slots.push_back(chosen[block] * block_size + token % block_size);
    }
  }
  return slots;
}

// The rows are fp32 [tokens, width].
void write_caches(const Arguments& args, const Tensor& latent, const Tensor& rotary) {
  const std::string_view mode = args.text("cache_mode");
  expect_one_of("cache_mode", mode,
                {"PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND"});
  const int64_t quantization = args.integer("kv_cache_quant_mode");
  TORCH_CHECK_NOT_IMPLEMENTED(quantization == 0 || quantization == 2,
                              "kv_cache_quant_mode must be 0 or 2, but got ", quantization);
  const auto cache_named = [&](std::string_view name) {
    expect_dims(name, args.tensor(name), mode == "TND" ? 3 : 4);
    return mode == "TND" ? args.tensor(name).unsqueeze(0) : args.tensor(name);
  };
  const int64_t blocks = cache_named("kv_cache").size(0);
  const int64_t block_size =
      expect_between("the block size", cache_named("kv_cache").size(1), 1, INT32_MAX);
  const auto prepare = [&](std::string_view name, const Tensor& rows, std::string_view scale) {
    const Tensor cache = cache_named(name);
    expect_shape(name, cache, {blocks, block_size, 1, rows.size(1)});
    expect_dtype(name, cache,
                 quantization == 0 ? args.tensor("weight_uk").scalar_type() : at::kChar);
    expect_writable(name, cache);
    if (mode.ends_with("NZ")) expect_whole_tiles(name, cache);
    const Tensor stored = quantization == 0
                              ? rows.to(cache.scalar_type())
                              : quantize(rows, Scaling::multiply,
                                         along_axis(scale, args[scale].toTensor(), rows, 1), {});
    return std::pair{cache, stored.unsqueeze(1).unsqueeze(0)};
  };
  const std::array writes{prepare("kv_cache", latent, "quant_scale_ckv"),
                          prepare("kr_cache", rotary, "quant_scale_ckr")};

  std::vector<int64_t> slots(blocks * block_size * (mode.starts_with("PA") ? 0 : 1));
  std::iota(slots.begin(), slots.end(), 0);
  if (mode.starts_with("PA_BLK")) {
    slots = slots_by_block(args, blocks, block_size);
  } else if (mode.starts_with("PA")) {
    slots = read_integers("cache_index", args["cache_index"].toTensor(), kNoSlot,
                          blocks * block_size - 1);
  }
  TORCH_CHECK(std::ssize(slots) == latent.size(0), "kv_cache and cache_index give places for ",
              slots.size(), " tokens, but there are ", latent.size(0));
  args.refuse_unread();
  for (const auto& [cache, tokens] : writes)
    mode.ends_with("NZ") ? scatter_tiles(cache, slots, tokens)
                         : scatter_slots({cache, 2}, slots, {tokens, 2});
}

Results prolog(const Arguments& args) {
  const Quantization quantization = read_quantization(args);
  const Tensor x = args.tensor("token_x");
  const Tensor absorbed = args.tensor("weight_uk");  // [heads, width, latent width]
  expect_dims("token_x", x, 2, 3);
  expect_dims("weight_uk", absorbed, 3);
  expect_dims("weight_dq", args.tensor("weight_dq"), 2);
  expect_dims("rope_cos", args.tensor("rope_cos"), x.dim());
  const c10::SymInt rank = args.tensor("weight_dq").sym_size(1);
  const c10::SymInt rotated = args.tensor("rope_cos").sym_size(-1);
  const auto shape_with = [&](c10::SymIntArrayRef rest) {
    at::SymDimVector shape(x.sym_sizes().begin(), x.sym_sizes().end() - 1);
    shape.append(rest.begin(), rest.end());
    return shape;
  };
  for (const char* name : {"rope_cos", "rope_sin", "rmsnorm_gamma_cq", "rmsnorm_gamma_ckv"})
    expect_floating(name, args.tensor(name));
  for (const char* name : {"rope_cos", "rope_sin"})
    expect_shape(name, args.tensor(name), shape_with(rotated));
  expect_shape("rmsnorm_gamma_cq", args.tensor("rmsnorm_gamma_cq"), rank);
  expect_shape("rmsnorm_gamma_ckv", args.tensor("rmsnorm_gamma_ckv"), absorbed.sym_size(2));

  const bool wants_norm = args.flag("query_norm_flag");
  const bool wants_scale = wants_norm && quantization != Quantization::none;
  const at::SymDimVector none{0};
  const Tensor query =
      absorbed.new_empty_symint(shape_with({absorbed.sym_size(0), absorbed.sym_size(2)}));
  const Tensor query_rope = absorbed.new_empty_symint(shape_with({absorbed.sym_size(0), rotated}));
  const Tensor norm =
      args.tensor("weight_uq_qr").new_empty_symint(wants_norm ? shape_with(rank) : none);
  const Tensor norm_scale = x.new_empty_symint(
      wants_scale ? at::SymDimVector{as_rows(x).sym_size(0), 1} : none, at::kFloat);
  Results results{query, query_rope, x.new_empty({0}, at::kFloat), norm, norm_scale};
  if (args.are_fake()) return results;

  Quantized tokens{as_rows(x)};
  if (quantization == Quantization::full)
    tokens.scale =
        token_scales("dequant_scale_x", args["dequant_scale_x"].toTensor(), tokens.values.size(0));
  Tensor low_rank = normalize(args, project(args, tokens, "dq", rank.expect_int()), "cq") *
                    args.real("qc_qr_scale");
  if (const char* name = "smooth_scales_cq"; quantization != Quantization::none && args.has(name))
    low_rank = low_rank * along_axis(name, args.tensor(name), low_rank, 1);
  const Quantized normalized = quantization == Quantization::none
                                   ? Quantized{low_rank.to(absorbed.scalar_type())}
                                   : quantize_per_token(low_rank);
  if (wants_norm) norm.copy_(normalized.values.view_as(norm));
  if (wants_scale) norm_scale.copy_(normalized.scale.view_as(norm_scale));

  const std::array<int64_t, 2> widths{absorbed.size(1), rotated.expect_int()};
  const std::vector<Tensor> heads =
      project(args, normalized, "uq_qr", absorbed.size(0) * (widths[0] + widths[1]))
          .unflatten(1, {absorbed.size(0), widths[0] + widths[1]})
          .split_with_sizes(widths, 2);
  query.flatten(0, -3).copy_(
      heads[0].to(absorbed.scalar_type()).transpose(0, 1).bmm(absorbed).transpose(0, 1));
  query_rope.flatten(0, -3).copy_(rotate(args, heads[1]));

  const std::vector<Tensor> keys = project(args, tokens, "dkv_kr", absorbed.size(2) + widths[1])
                                       .split_with_sizes({absorbed.size(2), widths[1]}, 1);
  write_caches(args, normalize(args, keys[0], "ckv") * args.real("kc_scale"),
               rotate(args, keys[1].unsqueeze(1)).squeeze(1));
  return results;
}

// The older forms tell the modes by the dtypes, and return the caches.
Results prolog_v1(const Arguments& args) {
  const auto is_int8 = [&](std::string_view name) {
    return args.tensor(name).scalar_type() == at::kChar ? 1 : 0;
  };
  const Results results =
      call_with("npu::npu_mla_prolog_v3", args,
                {{"weight_quant_mode", is_int8("weight_uq_qr") + is_int8("token_x")},
                 {"kv_cache_quant_mode", is_int8("kv_cache") + is_int8("kr_cache")}});
  return {results[0], results[1], args["kv_cache"], args["kr_cache"]};
}

Results prolog_v2(const Arguments& args) {
  Results results = prolog_v1(args);
  results.emplace_back(args.tensor("token_x").new_zeros({1}, at::kFloat));
  return results;
}

const std::string kOperands =
    "(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, Tensor "
    "weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor "
    "rope_cos, ";
const std::string kScales =
    "Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, Tensor? "
    "dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None, Tensor? "
    "quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, ";
const std::string kOptions =
    "float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, str cache_mode='PA_BSND'";
const std::string kOlder = kOperands +
                           "Tensor cache_index, Tensor(a!) kv_cache, Tensor(b!) kr_cache, *, " +
                           kScales + kOptions + ") -> (Tensor, Tensor, Tensor(a!), Tensor(b!)";

const Registration registration{
    {.schema = "npu_mla_prolog" + kOlder + ")",
     .body = prolog_v1,
     .composite = true,
     .effects = {.partial = {"kv_cache", "kr_cache"}},
     .notes = "The schema marks the caches as written"},
    {.schema = "npu_mla_prolog_v2" + kOlder + ", Tensor)",
     .body = prolog_v2,
     .composite = true,
     .effects = {.partial = {"kv_cache", "kr_cache"}},
     .notes = "Likewise. No int8 query"},
    {.schema =
         "npu_mla_prolog_v3" + kOperands +
         "Tensor(a!) kv_cache, Tensor(b!) kr_cache, *, Tensor? cache_index=None, " + kScales +
         "Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None, " + kOptions +
         ", bool query_norm_flag=False, int weight_quant_mode=0, int kv_cache_quant_mode=0, int "
         "query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, int "
         "tile_size=128, float qc_qr_scale=1.0, float kc_scale=1.0, int? token_x_dtype=None, int? "
         "weight_dq_dtype=None, int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, int? "
         "kv_cache_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     .body = prolog,
     .effects = {.writes = core::Writes::slots, .partial = {"kv_cache", "kr_cache"}},
     .notes = "Every cache mode, int8 weights, and int8 caches with a scale for each channel"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
