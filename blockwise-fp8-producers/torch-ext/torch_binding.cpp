// The operators. Each producer has two: `name` returns new tensors, and `name_into` writes to given ones.
#include <torch/csrc/stable/library.h>

#include <array>
#include <string>

#include "call.h"
#include "registration.h"

namespace fp8 {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

struct Producer {
  const char* name;
  Op op;
  const char* first;
  const char* second = nullptr;
};

constexpr std::array kProducers = {
    Producer{"quantize", Op::kQuantize, "input"},
    Producer{"gelu_tanh", Op::kGelu, "input"},
    Producer{"silu_mul", Op::kSiluMul, "gate", "up"},
    Producer{"silu_mul_merged", Op::kSiluMul, "gate_up"},
    Producer{"layer_norm", Op::kLayerNorm, "input"},
    Producer{"rms_norm", Op::kRmsNorm, "input"},
    Producer{"residual_add_rms_norm", Op::kResidualRmsNorm, "residual", "input"},
};

std::string schema(const Producer& producer, bool into) {
  const bool residual = producer.op == Op::kResidualRmsNorm;
  std::string text = std::string(producer.name) + (into ? "_into" : "") + "(Tensor " + producer.first;
  if (producer.second) text += std::string(", Tensor ") + producer.second;
  if (is_norm(producer.op)) text += ", Tensor? weight";
  if (has_bias(producer.op)) text += ", Tensor? bias";
  if (is_norm(producer.op)) text += ", float eps, float weight_offset";
  if (producer.op == Op::kSiluMul) text += ", float? limit";
  text += ", int flags";
  if (!into) return text + (residual ? ") -> (Tensor, Tensor, Tensor)" : ") -> (Tensor, Tensor)");
  return text + ", Tensor(a!) output, Tensor(b!) scale" + (residual ? ", Tensor(c!) residual_out" : "") + ") -> ()";
}

// Takes the arguments off the stack in the order of `schema`.
void invoke(const Producer& producer, bool into, StableIValue* stack) {
  const bool residual = producer.op == Op::kResidualRmsNorm;
  const StableIValue* next = stack;
  Call call;
  call.op = producer.op;
  call.merged = has_second_input(call.op) && !producer.second;
  call.first = {producer.first, to<Tensor>(*next++)};
  if (producer.second) call.second = {producer.second, to<Tensor>(*next++)};
  if (is_norm(call.op)) call.weight = {"weight", to<std::optional<Tensor>>(*next++)};
  if (has_bias(call.op)) call.bias = {"bias", to<std::optional<Tensor>>(*next++)};
  if (is_norm(call.op)) call.eps = to<double>(*next++);
  if (is_norm(call.op)) call.weight_offset = to<double>(*next++);
  if (call.op == Op::kSiluMul) call.limit = to<std::optional<double>>(*next++);
  call.flags = to<int64_t>(*next++);
  if (into) call.output = {"output", to<Tensor>(*next++), true};
  if (into) call.scale = {"scale", to<Tensor>(*next++), true};
  if (into && residual) call.residual_out = {"residual_out", to<Tensor>(*next++), true};

  check(call);
  run(call);
  if (into) return;
  if (residual) *stack++ = from(*call.residual_out.tensor);
  *stack++ = from(*call.output.tensor);
  *stack = from(*call.scale.tensor);
}

template <size_t kIndex, bool kInto>
void boxed(StableIValue* stack, uint64_t, uint64_t) {
  invoke(kProducers[kIndex], kInto, stack);
}

template <size_t kIndex = 0, class Library>
void implement(Library& library) {
  if constexpr (kIndex < kProducers.size()) {
    const std::string name = kProducers[kIndex].name;
    library.impl(name.c_str(), boxed<kIndex, false>);
    library.impl((name + "_into").c_str(), boxed<kIndex, true>);
    implement<kIndex + 1>(library);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY(TORCH_EXTENSION_NAME, library) {
  for (const Producer& producer : kProducers) {
    for (const bool into : {false, true}) library.def(schema(producer, into).c_str());
  }
}

// The CPU build takes CUDA tensors too, to say why it cannot run them.
STABLE_TORCH_LIBRARY_IMPL(TORCH_EXTENSION_NAME, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(TORCH_EXTENSION_NAME, CUDA, library) { implement(library); }

}  // namespace fp8

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
