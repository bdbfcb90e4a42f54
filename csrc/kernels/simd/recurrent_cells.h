// The arithmetic of each cell, for a run of hidden units of one sequence at one step. The gates are
// in PyTorch's order.
#pragma once

#include "kernels/recurrent.h"
#include "kernels/simd/math.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Rows that hold one run of units for each gate.
struct Gates {
  float* first;
  int64_t gate_stride;

  float* operator[](int64_t gate) const { return first + gate * gate_stride; }
};

struct CellForward {
  Gates gates;      // in: the input's share. Out: what backward needs, as Trace::gates
  Gates recurrent;  // the state's share
  const float* previous_h;
  float* h;
  float* c;  // updated in place
  bool keeps_gates;
};

struct CellBackward {
  Gates gates;
  const float* previous;  // c for an LSTM, h for a GRU
  const float* grad_h;
  // An LSTM updates the gradient of c here. A GRU leaves the gradient that reaches the previous h
  // without passing through the weights.
  float* carried;
  Gates grad_input_gates;
  Gates grad_hidden_gates;  // GRU only; for other cells they equal the input's
};

template <Cell kCell>
SOFTNPU_FLATTEN void cell_forward(const CellForward row, int64_t units) {
  for_each_vector(units, [&](int64_t j, auto lanes) {
    const auto sum = [&](int gate) {
      return load_vec(row.gates[gate] + j, lanes) + load_vec(row.recurrent[gate] + j);
    };
    const auto keep = [&](int gate, Vec value) {
      if (row.keeps_gates) store_vec(row.gates[gate] + j, value, lanes);
    };
    Vec h;
    if constexpr (kCell == Cell::lstm) {
      const Vec input = sigmoid(sum(0));
      const Vec forget = sigmoid(sum(1));
      const Vec candidate = tanh(sum(2));
      const Vec output = sigmoid(sum(3));
      const Vec c = fmadd(forget, load_vec(row.c + j), input * candidate);
      store_vec(row.c + j, c);
      h = output * tanh(c);
      keep(0, input);
      keep(1, forget);
      keep(2, candidate);
      keep(3, output);
    } else if constexpr (kCell == Cell::gru) {
      const Vec reset = sigmoid(sum(0));
      const Vec update = sigmoid(sum(1));
      const Vec recurrent = load_vec(row.recurrent[2] + j);
      const Vec candidate = tanh(fmadd(reset, recurrent, load_vec(row.gates[2] + j, lanes)));
      h = fmadd(load_vec(row.previous_h + j) - candidate, update, candidate);
      keep(0, reset);
      keep(1, update);
      keep(2, candidate);
      keep(3, recurrent);
    } else {
      h = kCell == Cell::tanh ? tanh(sum(0)) : clamp_min(sum(0), Vec{});
      keep(0, h);
    }
    store_vec(row.h + j, h, lanes);
  });
}

template <Cell kCell>
SOFTNPU_FLATTEN void cell_backward(const CellBackward row, int64_t units) {
  const Vec one = splat(1.F);
  const auto sigmoid_slope = [&](Vec y) { return y * (one - y); };
  const auto tanh_slope = [&](Vec y) { return one - y * y; };
  for_each_vector(units, [&](int64_t j, auto lanes) {
    const auto gate = [&](int index) { return load_vec(row.gates[index] + j, lanes); };
    const auto give = [&](const Gates& to, int index, Vec value) {
      store_vec(to[index] + j, value, lanes);
    };
    const Vec grad_h = load_vec(row.grad_h + j, lanes);
    if constexpr (kCell == Cell::lstm) {
      const Vec input = gate(0);
      const Vec forget = gate(1);
      const Vec candidate = gate(2);
      const Vec output = gate(3);
      const Vec previous_c = load_vec(row.previous + j, lanes);
      const Vec squashed = tanh(fmadd(forget, previous_c, input * candidate));
      const Vec grad_c = fmadd(grad_h * output, tanh_slope(squashed), load_vec(row.carried + j));
      give(row.grad_input_gates, 0, grad_c * candidate * sigmoid_slope(input));
      give(row.grad_input_gates, 1, grad_c * previous_c * sigmoid_slope(forget));
      give(row.grad_input_gates, 2, grad_c * input * tanh_slope(candidate));
      give(row.grad_input_gates, 3, grad_h * squashed * sigmoid_slope(output));
      store_vec(row.carried + j, grad_c * forget);
    } else if constexpr (kCell == Cell::gru) {
      const Vec reset = gate(0);
      const Vec update = gate(1);
      const Vec candidate = gate(2);
      const Vec grad_candidate = (grad_h - grad_h * update) * tanh_slope(candidate);
      const Vec grad_reset = grad_candidate * gate(3) * sigmoid_slope(reset);
      const Vec grad_update =
          grad_h * (load_vec(row.previous + j, lanes) - candidate) * sigmoid_slope(update);
      for (const Gates& to : {row.grad_input_gates, row.grad_hidden_gates}) {
        give(to, 0, grad_reset);
        give(to, 1, grad_update);
      }
      give(row.grad_input_gates, 2, grad_candidate);
      give(row.grad_hidden_gates, 2, grad_candidate * reset);
      store_vec(row.carried + j, grad_h * update);
    } else if constexpr (kCell == Cell::tanh) {
      give(row.grad_input_gates, 0, grad_h * tanh_slope(gate(0)));
    } else {
      give(row.grad_input_gates, 0, gate(0) <= 0.F ? Vec{} : grad_h);
    }
  });
}

// Calls body.operator()<cell>().
template <class Body>
void with_cell(Cell cell, const Body& body) {
  switch (cell) {
    case Cell::tanh: return body.template operator()<Cell::tanh>();
    case Cell::relu: return body.template operator()<Cell::relu>();
    case Cell::gru: return body.template operator()<Cell::gru>();
    case Cell::lstm: return body.template operator()<Cell::lstm>();
  }
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
