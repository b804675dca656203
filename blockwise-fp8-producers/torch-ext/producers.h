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
  bool counted = false;  // Calls with counts have operators of their own, so that other calls pay nothing for them.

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
    Producer{"adaptive_layer_norm", Op::kAdaptiveLayerNorm, "input"},
    Producer{"quantize_counted", Op::kQuantize, "input", nullptr, true},
    Producer{"silu_mul_counted", Op::kSiluMul, "gate", "up", true},
    Producer{"silu_mul_merged_counted", Op::kSiluMul, "gate_up", nullptr, true},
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
  if (producer.op == Op::kAdaptiveLayerNorm) {
    text += ", Tensor gain, Tensor shift, float eps";
  } else {
    if (is_norm(producer.op)) text += ", Tensor? weight";
    if (has_bias(producer.op)) text += ", Tensor? bias";
    if (is_norm(producer.op)) text += ", float eps, float weight_offset";
  }
  if (producer.op == Op::kSiluMul) text += ", float? limit";
  if (producer.counted) text += ", Tensor counts";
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
  // The fields are made in place and in order, since assigning to them would take as long as checking them.
  const Op op = producer.op;
  const bool adaptive = op == Op::kAdaptiveLayerNorm;
  return {
      op,
      has_second_input(op) && !producer.second,
      next.input(producer.first),
      producer.second ? next.input(producer.second) : Argument{},
      adaptive      ? next.input("gain")
      : is_norm(op) ? next.optional_input("weight")
                    : Argument{},
      adaptive       ? next.input("shift")
      : has_bias(op) ? next.optional_input("bias")
                     : Argument{},
      is_norm(op) ? next.number() : 0.0,
      is_norm(op) && !adaptive ? next.number() : 0.0,
      op == Op::kSiluMul ? next.optional_number() : std::nullopt,
      producer.counted ? next.input("counts") : Argument{},
      next.flags(),
      given == Given::kAll ? next.buffer("output") : Argument{},
      given == Given::kAll ? next.buffer("scale") : Argument{},
      given != Given::kNone && producer.has_sum() ? next.buffer("residual_out") : Argument{},
  };
}

}  // namespace fp8
