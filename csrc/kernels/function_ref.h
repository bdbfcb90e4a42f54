// A callable that is borrowed for the length of a call. Unlike std::function, it never allocates.
#pragma once

#include <type_traits>
#include <utility>

namespace softnpu::kernels {

template <class Signature>
class FunctionRef;

template <class... Arguments>
class FunctionRef<void(Arguments...)> {
 public:
  template <class Callable>
    requires std::is_invocable_v<const Callable&, Arguments...>
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* erased, Arguments... arguments) {
          (*static_cast<const Callable*>(erased))(std::forward<Arguments>(arguments)...);
        }) {}

  void operator()(Arguments... arguments) const {
    call_(callable_, std::forward<Arguments>(arguments)...);
  }

 private:
  const void* callable_;
  void (*call_)(const void*, Arguments...);
};

}  // namespace softnpu::kernels
