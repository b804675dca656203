// The operators. `name` returns new tensors, and `name_into` writes to given ones.
//
// Those that return tensors have a second overload for direct.cpp, `plain`, which is the same here. _library.py puts
// autograd above the default one only.
#include <torch/csrc/stable/library.h>

#include "producers.h"

namespace fp8 {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

struct StackReader {
  const StableIValue* stack;

  Argument input(const char* name) { return {name, to<Tensor>(*stack++), false}; }
  Argument buffer(const char* name) { return {name, to<Tensor>(*stack++), true}; }
  Argument optional_input(const char* name) {
    std::optional<Tensor> tensor = to<std::optional<Tensor>>(*stack++);
    return tensor ? Argument{name, std::move(*tensor), false} : Argument{};
  }
  double number() { return to<double>(*stack++); }
  std::optional<double> optional_number() { return to<std::optional<double>>(*stack++); }
  int64_t flags() { return to<int64_t>(*stack++); }
};

void invoke(const Producer& producer, Given given, StableIValue* stack) {
  Call call = read_call(producer, given, StackReader{stack});
  check(call);
  run(call);
  if (given == Given::kAll) return;
  if (given == Given::kNone && producer.has_sum()) *stack++ = from(*call.residual_out.tensor);
  *stack++ = from(*call.output.tensor);
  *stack = from(*call.scale.tensor);
}

template <size_t kIndex, Given kGiven>
void boxed(StableIValue* stack, uint64_t, uint64_t) {
  invoke(kProducers[kIndex], kGiven, stack);
}

template <size_t kIndex = 0, class Visit>
void for_each_operator(Visit visit) {
  if constexpr (kIndex < kProducers.size()) {
    const Producer& producer = kProducers[kIndex];
    const auto visit_overloads = [&](Given given, auto function) {
      const std::string name = operator_name(producer, given);
      visit(name, signature(producer, given), function);
      if (given != Given::kAll) visit(name + ".plain", signature(producer, given), function);
    };
    visit_overloads(Given::kNone, boxed<kIndex, Given::kNone>);
    visit_overloads(Given::kAll, boxed<kIndex, Given::kAll>);
    if (producer.has_sum()) visit_overloads(Given::kSum, boxed<kIndex, Given::kSum>);
    for_each_operator<kIndex + 1>(visit);
  }
}

template <class Library>
void implement(Library& library) {
  for_each_operator(
      [&](const std::string& name, const std::string&, auto function) { library.impl(name.c_str(), function); });
}

}  // namespace

STABLE_TORCH_LIBRARY(TORCH_EXTENSION_NAME, library) {
  for_each_operator(
      [&](const std::string& name, const std::string& rest, auto) { library.def((name + rest).c_str()); });
}

// The CPU build takes CUDA tensors too, to say why it cannot run them.
STABLE_TORCH_LIBRARY_IMPL(TORCH_EXTENSION_NAME, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(TORCH_EXTENSION_NAME, CUDA, library) { implement(library); }

}  // namespace fp8
