// The packed matrix product. A block of b is packed to stay in L2; then each strip of kTileRows
// rows of a stays in L1 while the block's panels stream past it.
#include <limits>
#include <vector>

#include "kernels/scratch.h"
#include "kernels/simd/gemm_parts.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Rows of a that are converted together: whole strips, and whole squares for a transposition.
constexpr int64_t kBandRows = 48;
// Rows whose unfinished sums are kept aside when `out` cannot hold them. b is packed once for each.
constexpr int64_t kSumRows = 22 * kBandRows;
// Multiply-adds that pay for waking a thread.
constexpr int64_t kThreadGrain = 1 << 17;

// Whether the tiles can write the result themselves, with nothing left to scale or round.
bool sums_in_place(const Gemm& product) {
  return product.out.has_fp32_rows() && product.alpha == 1 &&
         (!product.addend || (product.addend.has_fp32_rows() && product.beta == 1));
}

void multiply_band(Matrix a, const Panels& b, const Matrix& addend, const Matrix& sums) {
  // The tiles can read a transposed a too, unless its columns crowd into a few cache sets.
  const bool readable_columns =
      a.dtype == Dtype::f32 && a.row_stride == 1 && a.col_stride % 128 != 0;
  if (!a.has_fp32_rows() && !readable_columns) {
    const Matrix widened = thread_scratch(Slot::gemm_a, a.rows, a.cols);
    convert({a, widened});
    a = widened;
  }
  for (int64_t row = 0; row < a.rows;) {
    // Fewer than two strips go together, for multiply_panel to share out.
    const Range strip{row, a.rows - row < 2 * kTileRows ? a.rows : row + kTileRows};
    for_each_panel(b.cols, [&](Range cols) {
      multiply_panel(a.row_range(strip), b.panel(cols), addend.block(strip, cols),
                     sums.block(strip, cols));
    });
    row = strip.end;
  }
}

// The product's columns fit in one packed block.
void multiply_block(const Gemm& product, int64_t depth_blocks) {
  const int64_t rows = product.out.rows;
  const int64_t cols = product.out.cols;
  const bool in_place = sums_in_place(product);
  const bool reuse_band = !in_place && depth_blocks == 1;
  const Matrix all_sums =
      in_place ? product.out : thread_scratch(Slot::gemm_c, reuse_band ? kBandRows : rows, cols);

  for (int64_t block = 0; block < depth_blocks; ++block) {
    const Range depth = share_of(product.a.cols, block, depth_blocks, 16);
    const Panels b = pack(product.b.row_range(depth),
                          thread_scratch(Slot::gemm_b, Panels::floats(depth.size(), cols)));
    for (int64_t row = 0; row < rows; row += kBandRows) {
      const Range band{row, std::min(row + kBandRows, rows)};
      const Matrix sums = all_sums.row_range(reuse_band ? Range{0, band.size()} : band);
      const Matrix first_addend = in_place ? product.addend.row_range(band) : Matrix{};
      multiply_band(product.a.block(band, depth), b, block == 0 ? first_addend : sums, sums);
      if (!in_place && block == depth_blocks - 1)
        finish_product(product.block(band, {0, cols}), sums);
    }
  }
}

void gemm_packed(const Gemm& product) {
  const int64_t rows = product.out.rows;
  const int64_t cols = product.out.cols;
  const int64_t depth_blocks = std::max<int64_t>(ceil_div(product.a.cols, kDepthBlock), 1);
  const int64_t depth = std::max<int64_t>(ceil_div(product.a.cols, depth_blocks), 128);
  // Half of L2 holds the block of b; a and the sums pass through the rest.
  const int64_t panels = std::max<int64_t>(l2_cache_bytes() / 2 / (4 * depth * kTileCols), 1);
  const int64_t col_blocks = ceil_div(cols, panels * kTileCols);
  const int64_t row_blocks =
      sums_in_place(product) || depth_blocks == 1 ? 1 : ceil_div(rows, kSumRows);
  for (int64_t i = 0; i < row_blocks; ++i) {
    for (int64_t j = 0; j < col_blocks; ++j) {
      multiply_block(product.block(share_of(rows, i, row_blocks, kBandRows),
                                   share_of(cols, j, col_blocks, kLanes)),
                     depth_blocks);
    }
  }
}

bool has_few_rows(const Gemm& product) {
  return product.out.rows <= kFewRows && product.a.cols > 0 &&
         (product.b.col_stride == 1 || product.b.row_stride == 1);
}

// The product or its transpose, whichever puts the long, dense side of `out` along the vectors.
Gemm oriented(const Gemm& product) {
  const Matrix& out = product.out;
  if (std::min(out.rows, out.cols) <= kFewRows) {
    return out.cols < out.rows && out.rows > kFewRows ? product.transposed() : product;
  }
  return out.has_dense_rows() ? product : product.transposed();
}

// Threads take rectangles of `out` and never wait for each other. Returns how many cuts across the
// rows make the slowest one quickest.
int64_t choose_row_shares(const Gemm& product, int64_t threads) {
  // Packing a column of b costs as much as multiplying it by this many rows; likewise a row of a.
  const int64_t pack_cost = product.b.has_dense_rows() ? 6 : 12;
  const int64_t widen_cost = product.a.has_dense_rows() ? 4 : 12;
  int64_t best = 1;
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (int64_t shares = 1; shares <= threads; ++shares) {
    const int64_t rows = ceil_div(product.out.rows, shares);
    const int64_t cols = round_up(ceil_div(product.out.cols, threads / shares), kLanes);
    const int64_t cost = (rows + pack_cost) * (cols + widen_cost);
    if (cost < best_cost) {
      best = shares;
      best_cost = cost;
    }
  }
  return best;
}

// Rectangle `share` of those that `threads` threads take.
Part part_of(const Gemm& product, int64_t share, int64_t threads) {
  const int64_t row_shares = has_few_rows(product) ? 1 : choose_row_shares(product, threads);
  const int64_t col_shares = threads / row_shares;
  return {share_of(product.out.rows, share / col_shares, row_shares),
          share_of(product.out.cols, share % col_shares, col_shares, kLanes)};
}

// In multiply-adds, with the reading of b and the writing of `out`.
int64_t work_of(const Gemm& product) {
  const Matrix& out = product.out;
  return out.rows == 0 ? 0 : (out.rows + kFewRows) * out.cols * (product.a.cols + kLanes);
}

bool suits_bfloat16_pairs(const Gemm& product) {
  const auto suits = [](const Matrix& operand) {
    return operand.dtype == Dtype::bf16 && (operand.row_stride == 1 || operand.col_stride == 1);
  };
  return suits(product.a) && suits(product.b) && has_bfloat16_instructions();
}

}  // namespace

void finish_product(const Gemm& product, const Matrix& sums) {
  if (product.addend || product.alpha != 1) {
    const Vec alpha = splat(product.alpha);
    const Vec beta = splat(product.beta);
    const Matrix addend = thread_scratch(Slot::gemm_a, 1, sums.cols);
    for (int64_t row = 0; row < sums.rows; ++row) {
      if (product.addend && (row == 0 || product.addend.row_stride != 0)) {
        convert({product.addend.row_range({row, row + 1}), addend});
      }
      float* sum = sums.at(row);
      const float* extra = product.addend ? addend.at(0) : nullptr;
      // Scratch rows are padded to whole vectors.
      for (int64_t i = 0; i < sums.cols; i += kLanes) {
        const Vec scaled = alpha * load_vec(sum + i);
        store_vec(sum + i, extra != nullptr ? fmadd(beta, load_vec(extra + i), scaled) : scaled);
      }
    }
  }
  convert({sums, product.out});
}

void gemm_on_this_thread(const Gemm& product) {
  has_few_rows(product) ? gemm_few_rows(product) : gemm_packed(product);
}

void gemm(const Gemm& requested) {
  if (requested.out.rows == 0 || requested.out.cols == 0) return;
  const Gemm product = oriented(requested);
  const bool few_rows = has_few_rows(product);
  const int64_t threads = threads_for(
      std::max(product.out.rows, kFewRows) * product.out.cols * product.a.cols, kThreadGrain);
  // The form is chosen for the whole product, so that the order of the sums ignores the cuts.
  parallel_for(threads, 1, [&](Range shares) {
    for (int64_t share = shares.begin; share < shares.end; ++share) {
      const auto [rows, cols] = part_of(product, share, threads);
      if (rows.size() == 0 || cols.size() == 0) continue;
      few_rows ? gemm_few_rows(product.block(rows, cols)) : gemm_packed(product.block(rows, cols));
    }
  });
}

void batched_gemm(const BatchedGemm& batch) {
  const Gemm& first = batch.first;
  const auto multiply = [&](int64_t i) {
    gemm({first.a.shifted(i * batch.strides.a), first.b.shifted(i * batch.strides.b),
          first.out.shifted(i * batch.strides.out), first.addend.shifted(i * batch.strides.addend),
          first.alpha, first.beta});
  };
  // Threads take whole products while that is even, and then share each of the rest.
  const int64_t work = std::max(first.out.rows, kFewRows) * round_up(first.out.cols, kLanes) *
                       std::max(first.a.cols, kLanes);
  const int64_t threads = threads_for(batch.count * work, kThreadGrain);
  const int64_t whole = work < 2 * kThreadGrain ? batch.count : batch.count / threads * threads;
  parallel_for(whole, whole / threads, [&](Range range) {
    for (int64_t i = range.begin; i < range.end; ++i) multiply(i);
  });
  for (int64_t i = whole; i < batch.count; ++i) multiply(i);
}

void share_products(Gemms products, FunctionRef<void(size_t, Part)> body) {
  // A product is cut if it would take more than this fraction of one thread's time.
  constexpr int64_t kTasksPerThread = 8;
  struct Task {
    int64_t work;
    size_t index;
    Part part;
  };
  int64_t total = 0;
  for (const Gemm& product : products) total += work_of(product);
  const int64_t threads = threads_for(total, kThreadGrain);
  const int64_t longest = std::max(total / (threads * kTasksPerThread), kThreadGrain);

  std::vector<Task> tasks;
  for (size_t index = 0; index < products.size(); ++index) {
    const int64_t work = work_of(products[index]);
    const int64_t shares = std::min(ceil_div(work, longest), threads);
    for (int64_t share = 0; share < shares; ++share) {
      const Part part = part_of(products[index], share, shares);
      if (part.rows.size() > 0 && part.cols.size() > 0)
        tasks.push_back({work / shares, index, part});
    }
  }
  // The short tasks come last, and even out the threads.
  std::ranges::sort(tasks, std::greater{}, &Task::work);
  share_tasks(std::ssize(tasks), threads,
              [&](int64_t task, int64_t /*worker*/) { body(tasks[task].index, tasks[task].part); });
}

void grouped_gemm(const Gemms& requested) {
  std::vector<Gemm> products(requested.size());
  std::ranges::transform(requested, products.begin(), oriented);
  share_products(products, [&](size_t index, Part part) {
    const Gemm& whole = products[index];
    const Gemm product = whole.block(part.rows, part.cols);
    if (has_few_rows(whole)) return gemm_few_rows(product);
    suits_bfloat16_pairs(whole) ? gemm_bfloat16_pairs(product) : gemm_packed(product);
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
