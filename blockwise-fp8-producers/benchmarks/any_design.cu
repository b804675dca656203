// The entry points of any_design.py: the product's kernels, launched with a design that the caller names.
#include <cstdio>
#include <exception>

#include "../csrc/cuda/choice.h"
#include "../csrc/cuda/kernels.h"

namespace {

// A plain call on contiguous rows. any_design.py has the same fields.
struct Request {
  char *first, *second, *weight, *bias, *codes, *sum, *scales;
  int64_t vector_stride, scale_row_stride, scale_column_stride;  // bytes
  uint32_t op, fp16, packed, rows, padded_rows, batch_rows, groups, sms, device;
};

fp8::Problem problem_of(const Request& request) {
  const int64_t width = request.groups * fp8::kGroup;
  fp8::Problem p{};
  p.op = fp8::Op(request.op);
  p.fp16 = request.fp16;
  p.power_of_two = request.packed;
  p.rows = request.rows;
  p.padded_rows = request.padded_rows;
  p.groups = request.groups;
  p.eps = 1e-6f;
  p.limit = INFINITY;
  p.first = {request.first, 2 * width, 0, 1};
  p.second = {request.second, 2 * width, 0, 1};
  p.weight = {request.weight, false};
  p.bias = {request.bias, false};
  p.codes = {request.codes, width, 0, 1};
  p.sum = {request.sum, 2 * width, 0, 1};
  p.scales = {request.scales, request.scale_row_stride, request.scale_column_stride, bool(request.packed)};
  p.batch_rows = fp8::IntegerDivisor(request.batch_rows);
  p.weight_stride = p.bias_stride = request.vector_stride;
  return p;
}

}  // namespace

// Gives 0 after a launch, 1 if the design cannot run this call, and 2 after an error. A null design is the product's.
extern "C" int launch(const void* call, const fp8::Design* design, void* stream) {
  const Request& request = *static_cast<const Request*>(call);
  const fp8::Problem p = problem_of(request);
  if (design && !fp8::can_run(p, *design)) return 1;
  try {
    const fp8::Plan plan = design ? fp8::make_plan(p, *design, request.sms) : fp8::choose_plan(p, request.sms);
    fp8::run_plan(p, plan, request.device, stream);
  } catch (const std::exception& error) {
    fprintf(stderr, "%s\n", error.what());
    return 2;
  }
  return 0;
}
