// The producers by name, and the order of their arguments.
#pragma once

#include <array>
#include <string>

#include "call.h"

namespace fp8 {

struct Producer {
  const char* name;
  Op op;
  const char* first;
  const char* second = nullptr;

  constexpr bool has_sum() const { return op == Op::kResidualRmsNorm; }
};

inline constexpr std::array kProducers = {
    Producer{"quantize", Op::kQuantize, "input"},
    Producer{"gelu_tanh", Op::kGelu, "input"},
    Producer{"silu_mul", Op::kSiluMul, "gate", "up"},
    Producer{"silu_mul_merged", Op::kSiluMul, "gate_up"},
    Producer{"layer_norm", Op::kLayerNorm, "input"},
    Producer{"rms_norm", Op::kRmsNorm, "input"},
    Producer{"residual_add_rms_norm", Op::kResidualRmsNorm, "residual", "input"},
};

// Which buffers a call brings. It returns the other results.
enum class Given { kNone, kSum, kAll };

inline std::string operator_name(const Producer& producer, Given given) {
  return std::string(producer.name) + (given == Given::kAll ? "_into" : given == Given::kSum ? "_sum_into" : "");
}

// A schema, after the operator's name.
inline std::string signature(const Producer& producer, Given given) {
  std::string text = std::string("(Tensor ") + producer.first;
  if (producer.second) text += std::string(", Tensor ") + producer.second;
  if (is_norm(producer.op)) text += ", Tensor? weight";
  if (has_bias(producer.op)) text += ", Tensor? bias";
  if (is_norm(producer.op)) text += ", float eps, float weight_offset";
  if (producer.op == Op::kSiluMul) text += ", float? limit";
  text += ", int flags";
  if (given == Given::kAll) text += ", Tensor(a!) output, Tensor(b!) scale";
  if (given != Given::kNone && producer.has_sum()) text += ", Tensor(c!) residual_out";
  if (given == Given::kAll) return text + ") -> ()";
  return text +
         (given == Given::kNone && producer.has_sum() ? ") -> (Tensor, Tensor, Tensor)" : ") -> (Tensor, Tensor)");
}

// Takes the arguments from `next` in the order of `signature`.
template <class Reader>
Call read_call(const Producer& producer, Given given, Reader&& next) {
  Call call;
  call.op = producer.op;
  call.merged = has_second_input(call.op) && !producer.second;
  call.first = next.input(producer.first);
  if (producer.second) call.second = next.input(producer.second);
  if (is_norm(call.op)) call.weight = next.optional_input("weight");
  if (has_bias(call.op)) call.bias = next.optional_input("bias");
  if (is_norm(call.op)) call.eps = next.number();
  if (is_norm(call.op)) call.weight_offset = next.number();
  if (call.op == Op::kSiluMul) call.limit = next.optional_number();
  call.flags = next.flags();
  if (given == Given::kAll) call.output = next.buffer("output");
  if (given == Given::kAll) call.scale = next.buffer("scale");
  if (given != Given::kNone && producer.has_sum()) call.residual_out = next.buffer("residual_out");
  return call;
}

}  // namespace fp8
