#include "kernels/rotary.h"

#include "kernels/simd/row_blocks.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

SOFTNPU_INLINE inline Vec turn_neighbours(Vec value) {
  return swap_lanes<1>(value) * to_floats((lane_numbers() & 1) * 2 - 1);
}

template <class T, class Table>
SOFTNPU_INLINE inline void rotate_halves(const T* x, const Table* cos, const Table* sin, T* out,
                                         int64_t half, bool transposed) {
  for_each_vector(half, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
    const Vec a = load_vec(x + i, lanes);
    const Vec b = load_vec(x + half + i, lanes);
    const Vec first_sin = -load_vec(sin + i, lanes);
    const Vec second_sin = load_vec(sin + half + i, lanes);
    const Vec a_cos = a * load_vec(cos + i, lanes);
    const Vec b_cos = b * load_vec(cos + half + i, lanes);
    store_vec(out + i, fmadd(b, transposed ? second_sin : first_sin, a_cos), lanes);
    store_vec(out + half + i, fmadd(a, transposed ? first_sin : second_sin, b_cos), lanes);
  });
}

template <class T, class Table>
SOFTNPU_INLINE inline void rotate_neighbours(const T* x, const Table* cos, const Table* sin, T* out,
                                             int64_t width, bool transposed) {
  for_each_vector(width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
    const Vec value = load_vec(x + i, lanes);
    const Vec sine = load_vec(sin + i, lanes);
    const Vec turned = transposed ? -turn_neighbours(value * sine) : turn_neighbours(value) * sine;
    store_vec(out + i, fmadd(value, load_vec(cos + i, lanes), turned), lanes);
  });
}

// `count` rows from `index` on, along the last dimension of the grid.
template <class T, class Table>
SOFTNPU_FLATTEN void rotate_rows(const Rotation call, const GridIndex& index, int64_t count) {
  const T* x = call.x.at<T>(index);
  const Table* cos = call.cos.at<Table>(index);
  const Table* sin = call.sin.at<Table>(index);
  T* out = call.out.at<T>(index);
  for (int64_t row = 0; row < count; ++row) {
    if (call.pairing == Pairing::halves) {
      rotate_halves(x, cos, sin, out, call.width / 2, call.transposed);
    } else {
      rotate_neighbours(x, cos, sin, out, call.width, call.transposed);
    }
    x += call.x.strides[2];
    cos += call.cos.strides[2];
    sin += call.sin.strides[2];
    out += call.out.strides[2];
  }
}

template <class T>
SOFTNPU_FLATTEN void add_products(Pairing pairing, int64_t width, const T* x, const T* grad,
                                  float* grad_cos, float* grad_sin) {
  const auto add = [&](int64_t i, auto lanes, Vec value, Vec turned) {
    const Vec weight = load_vec(grad + i, lanes);
    store_vec(grad_cos + i, fmadd(weight, value, load_vec(grad_cos + i, lanes)), lanes);
    store_vec(grad_sin + i, fmadd(weight, turned, load_vec(grad_sin + i, lanes)), lanes);
  };
  const int64_t half = width / 2;
  for_each_vector(pairing == Pairing::halves ? half : width, [&](int64_t i, auto lanes) {
    const Vec a = load_vec(x + i, lanes);
    if (pairing == Pairing::neighbours) return add(i, lanes, a, turn_neighbours(a));
    const Vec b = load_vec(x + half + i, lanes);
    add(i, lanes, a, -b);
    add(half + i, lanes, b, a);
  });
}

template <class Body>
void for_each_index(const std::array<Range, 3>& box, const Body& body) {
  for (int64_t i = box[0].begin; i < box[0].end; ++i) {
    for (int64_t j = box[1].begin; j < box[1].end; ++j) {
      for (int64_t k = box[2].begin; k < box[2].end; ++k) body(GridIndex{i, j, k});
    }
  }
}

// Elements in a run of rows. Its part of the tables stays in the cache while the heads pass by.
constexpr int64_t kRunElements = 1 << 14;

int64_t runs_in(int64_t rows, int64_t width) {
  return std::min(rows, ceil_div(rows * width, kRunElements));
}

}  // namespace

void rotate(const Rotation& call) {
  void (*rows_of)(Rotation, const GridIndex&, int64_t) = nullptr;
  with_type(call.x.dtype, [&]<class T>() {
    rows_of = call.cos.dtype == Dtype::f32 ? rotate_rows<T, float> : rotate_rows<T, T>;
  });
  const int64_t middle = call.sizes[1];
  const int64_t runs = runs_in(call.sizes[2], call.width);
  const int64_t grain = ceil_div(2 * kRowGrain * runs, call.sizes[2] * call.width);
  parallel_for(call.sizes[0] * runs * middle, grain, [&](Range tasks) {
    for (int64_t sweep = tasks.begin / middle; sweep * middle < tasks.end; ++sweep) {
      const Range rows = share_of(call.sizes[2], sweep % runs, runs);
      const Range mine = tasks.shifted(-sweep * middle);
      for (int64_t j = std::max<int64_t>(mine.begin, 0); j < std::min(mine.end, middle); ++j)
        rows_of(call, {sweep / runs, j, rows.begin}, rows.size());
    }
  });
}

void rotation_table_gradients(const RotationTableGradients& call) {
  // A task owns a run of the tables' rows, so no two threads add to the same one.
  const GridIndex& kept = call.table_sizes;
  const int64_t runs = runs_in(kept[2], call.width);
  const int64_t tasks = kept[0] * kept[1] * runs;
  const int64_t elements = call.sizes[0] * call.sizes[1] * call.sizes[2] * call.width;
  parallel_for(tasks, ceil_div(kRowGrain * tasks, elements), [&](Range range) {
    for (int64_t task = range.begin; task < range.end; ++task) {
      std::array box{Range{0, 1}.shifted(task / runs / kept[1]),
                     Range{0, 1}.shifted(task / runs % kept[1]),
                     share_of(kept[2], task % runs, runs)};
      for_each_index(box, [&](const GridIndex& index) {
        std::fill_n(call.grad_cos.at<float>(index), call.width, 0.F);
        std::fill_n(call.grad_sin.at<float>(index), call.width, 0.F);
      });
      for (size_t dim = 0; dim < box.size(); ++dim) {
        if (kept[dim] == 1) box[dim] = {0, call.sizes[dim]};
      }
      with_type(call.x.dtype, [&]<class T>() {
        for_each_index(box, [&](const GridIndex& index) {
          add_products(call.pairing, call.width, call.x.at<T>(index), call.grad.at<T>(index),
                       call.grad_cos.at<float>(index), call.grad_sin.at<float>(index));
        });
      });
    }
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
