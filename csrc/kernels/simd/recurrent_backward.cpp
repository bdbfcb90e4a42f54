#include "kernels/gemm.h"
#include "kernels/simd/recurrent_cells.h"
#include "kernels/simd/recurrent_steps.h"
#include "kernels/simd/row_sums.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Gradients, all fp32.
struct DirectionState {
  Matrix h;             // [batch, P], from the steps already undone
  Matrix c;             // [batch, H]
  Matrix total;         // [batch, P], that and the output's
  Matrix unprojected;   // [batch, H]
  Matrix input_gates;   // [rows, G * H]
  Matrix hidden_gates;  // [rows, G * H]; the same matrix, except in a GRU
  Matrix projected;     // [rows, P], `total` at every step
};

class BackwardPass {
 public:
  explicit BackwardPass(const RecurrentBackward& layer)
      : layer_(layer), shape_(layer.shape), schedule_(shape_, std::ssize(layer.directions)) {
    for (size_t d = 0; d < layer.directions.size(); ++d)
      states_[d] = initial_state(layer.directions[d]);
    if (shape_.steps() > 1) packed_ = workspace_.floats(schedule_.copies() * packed_floats());
  }

  void run() {
    schedule_.run([&](const Lane& lane) {
      with_cell(shape_.cell, [&]<Cell kCell>() { run_lane<kCell>(lane); });
    });
    if (layer_.grad_sequence) write_sequence_gradient();
    for (size_t d = 0; d < layer_.directions.size(); ++d)
      write_weight_gradients(layer_.directions[d], states_[d]);
  }

 private:
  int64_t gate_floats() const { return Panels::floats(shape_.gate_width(), shape_.state); }
  int64_t packed_floats() const {
    return gate_floats() + (shape_.projected ? Panels::floats(shape_.state, shape_.hidden) : 0);
  }

  DirectionState initial_state(const BackwardDirection& direction) {
    const int64_t batch = shape_.batch();
    DirectionState state;
    state.h = fp32_copy(workspace_, direction.grad_outputs.hn, batch, shape_.state);
    if (shape_.cell == Cell::lstm)
      state.c = fp32_copy(workspace_, direction.grad_outputs.cn, batch, shape_.hidden);
    state.total =
        direction.grad_outputs.sequence ? workspace_.matrix(batch, shape_.state) : state.h;
    state.input_gates = workspace_.matrix(shape_.rows(), shape_.gate_width());
    state.hidden_gates = shape_.cell == Cell::gru
                             ? workspace_.matrix(shape_.rows(), shape_.gate_width())
                             : state.input_gates;
    if (shape_.projected) {
      state.unprojected = workspace_.matrix(batch, shape_.hidden);
      state.projected = workspace_.matrix(shape_.rows(), shape_.state);
    }
    return state;
  }

  template <Cell kCell>
  void run_lane(const Lane& lane) const {
    const DirectionState& state = states_[lane.direction];
    const BackwardDirection& direction = layer_.directions[lane.direction];
    const Range state_cols = shape_.projected ? Range{0, shape_.state} : lane.units;
    const auto memory = [&](int64_t offset) {
      return packed_ != nullptr ? packed_ + lane.copy * packed_floats() + offset : nullptr;
    };
    const StepWeight hidden_weight(direction.inputs.hidden_weight.col_range(state_cols),
                                   memory(Panels::floats(shape_.gate_width(), state_cols.begin)));
    const StepWeight projection =
        shape_.projected ? StepWeight(direction.inputs.projection, memory(gate_floats()))
                         : StepWeight();

    for (int64_t taken = shape_.steps() - 1; taken >= 0; --taken) {
      const Step step(shape_, lane, taken);
      if (step.rows.size() == 0) continue;
      const Matrix grad_h = state.h.block(step.sequences, state_cols);
      const Matrix total = state.total.block(step.sequences, state_cols);
      if (direction.grad_outputs.sequence) {
        convert({direction.grad_outputs.sequence.block(step.rows, state_cols), total});
        add_rows(grad_h, total);
      }
      if (shape_.projected) {
        convert({total, state.projected.row_range(step.rows)});
        projection.multiply(total, {}, state.unprojected.row_range(step.sequences), taken);
      }
      undo_gates<kCell>(lane, step);
      if (taken == 0 && !direction.grad_inputs.h0) break;
      lane.team.wait_for_team();
      hidden_weight.multiply(state.hidden_gates.row_range(step.rows),
                             kCell == Cell::gru ? grad_h : Matrix{}, grad_h, taken);
    }

    const auto hand_over = [&](const Matrix& from, const Matrix& to, Range cols) {
      if (to) convert({from.block(lane.sequences, cols), to.block(lane.sequences, cols)});
    };
    hand_over(state.h, direction.grad_inputs.h0, state_cols);
    hand_over(state.c, direction.grad_inputs.c0, lane.units);
  }

  template <Cell kCell>
  void undo_gates(const Lane& lane, const Step& step) const {
    const DirectionState& state = states_[lane.direction];
    const Trace& trace = layer_.directions[lane.direction].trace;
    const bool lstm = kCell == Cell::lstm;
    const int64_t unit = lane.units.begin;
    for (int64_t i = 0; i < step.rows.size(); ++i) {
      const int64_t row = step.rows.begin + i;
      const int64_t sequence = step.sequences.begin + i;
      cell_backward<kCell>({{trace.gates.at(row, unit), shape_.hidden},
                            (lstm ? trace.previous_c : trace.previous_h).at(row, unit),
                            (shape_.projected ? state.unprojected : state.total).at(sequence, unit),
                            (lstm ? state.c : state.h).at(sequence, unit),
                            {state.input_gates.at(row, unit), shape_.hidden},
                            {state.hidden_gates.at(row, unit), shape_.hidden}},
                           lane.units.size());
    }
  }

  void write_sequence_gradient() {
    const Matrix& result = layer_.grad_sequence;
    Matrix first;
    if (layer_.directions.size() == 2) {
      // The first direction's share waits in fp32, so that the sum is rounded once.
      first = result.has_fp32_rows() ? result : workspace_.matrix(result.rows, result.cols);
      gemm({states_[0].input_gates, layer_.directions[0].inputs.input_weight, first, {}});
    }
    const size_t last = layer_.directions.size() - 1;
    gemm({states_[last].input_gates, layer_.directions[last].inputs.input_weight, result, first});
  }

  void write_weight_gradients(const BackwardDirection& direction,
                              const DirectionState& state) const {
    const DirectionInputs<Matrix>& grads = direction.grad_inputs;
    const auto correlate = [](const Matrix& grad, const Matrix& operand, const Matrix& result) {
      if (result) gemm({grad.transposed(), operand, result, {}});
    };
    correlate(state.input_gates, layer_.sequence, grads.input_weight);
    correlate(state.hidden_gates, direction.trace.previous_h, grads.hidden_weight);
    correlate(state.projected, direction.trace.unprojected, grads.projection);

    if (grads.input_bias) sum_rows(state.input_gates, grads.input_bias);
    if (!grads.hidden_bias) return;
    if (shape_.cell != Cell::gru && grads.input_bias &&
        grads.input_bias.dtype == grads.hidden_bias.dtype) {
      convert({grads.input_bias, grads.hidden_bias});
    } else {
      sum_rows(state.hidden_gates, grads.hidden_bias);
    }
  }

  static void sum_rows(const Matrix& rows, const Matrix& sum) {
    float one = 1;
    gemm({{&one, Dtype::f32, 1, rows.rows, 0, 0}, rows, sum, {}});
  }

  const RecurrentBackward& layer_;
  const RecurrentShape& shape_;
  Schedule schedule_;
  Workspace workspace_;
  std::array<DirectionState, 2> states_;
  float* packed_ = nullptr;
};

}  // namespace

void recurrent_backward(const RecurrentBackward& layer) { BackwardPass(layer).run(); }

}  // namespace softnpu::kernels::SOFTNPU_ISA
