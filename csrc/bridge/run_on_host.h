// The bridge without boxing, for C++ callers: run_on_host<at::_ops::leaky_relu>(self, slope).
#pragma once

#include <tuple>
#include <type_traits>

#include "bridge/boxed.h"
#include "bridge/host_call.h"

namespace softnpu::bridge {

template <class Op, class Signature = typename Op::schema>
struct UnboxedBridge;

template <class Op, class Result, class... Arguments>
struct UnboxedBridge<Op, Result(Arguments...)> {
  static constexpr bool kWrites = (std::is_same_v<Arguments, at::Tensor&> || ...);

  template <class Declared>
  static auto lend(HostCall& call, Declared argument) {
    using Value = std::remove_cvref_t<Declared>;
    static_assert(!std::is_same_v<Value, at::TensorList> &&
                      !std::is_same_v<Value, std::optional<at::Generator>>,
                  "lists and generators go through the boxed bridge");
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      return call.lend(argument, std::is_same_v<Declared, at::Tensor&> ? Use::write : Use::read);
    } else if constexpr (std::is_same_v<Value, std::optional<at::Tensor>>) {
      return argument ? Value(call.lend(*argument, Use::read)) : Value();
    } else {
      return Value(argument);
    }
  }

  template <class Value>
  static Value reclaim(const HostCall& call, Value result) {
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      return call.reclaim(std::move(result));
    } else if constexpr (requires { std::tuple_size<Value>::value; }) {
      return std::apply([&](auto&... part) { return Value{call.reclaim(std::move(part))...}; },
                        result);
    } else {
      return result;
    }
  }

  template <class Value>
  static bool is_complex_half(const Value& argument) {
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      return argument.defined() && argument.scalar_type() == at::kComplexHalf;
    } else {
      return false;
    }
  }

  // An operator that writes must write to one tensor, and return it.
  static Result run(Arguments... arguments) {
    if constexpr (std::is_same_v<std::remove_cvref_t<Result>, at::Tensor>) {
      // The one dtype rule that these operators may have.
      if ((is_complex_half(arguments) || ...)) [[unlikely]] {
        torch::jit::Stack stack{c10::IValue(arguments)...};
        static const auto route = boxed_route(Op::name, Op::overload_name);
        route(stack);
        if constexpr (kWrites) {
          return std::get<at::Tensor&>(std::tuple<Arguments&...>(arguments...));
        } else {
          return std::move(stack[0]).toTensor();
        }
      }
    }
    HostCall call(Op::name, kWrites);
    std::tuple<std::remove_cvref_t<Arguments>...> lent{lend<Arguments>(call, arguments)...};
    const auto run_kernel = [&]() -> Result {
      const HostCall::Scope scope(call);
      constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);
      return std::apply(
          [&](auto&... argument) -> Result { return Op::redispatch(kCpu, argument...); }, lent);
    };
    if constexpr (kWrites) {
      run_kernel();
      call.write_back();
      return std::get<at::Tensor&>(std::tuple<Arguments&...>(arguments...));
    } else {
      return reclaim(call, run_kernel());
    }
  }
};

// The name under which a library registers the operator.
template <class Op>
std::string full_name() {
  return *Op::overload_name == '\0' ? Op::name : c10::str(Op::name, ".", Op::overload_name);
}

template <class Op>
inline constexpr auto run_on_host = &UnboxedBridge<Op>::run;

}  // namespace softnpu::bridge
