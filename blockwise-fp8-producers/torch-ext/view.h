// A tensor's place in memory: whether the backends can walk it, and whether it overlaps another.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "../csrc/problem.h"

namespace fp8 {

// Borrows its sizes and strides. It has at least one axis, and the last one runs along a row.
struct View {
  char* data = nullptr;
  int64_t axes = 0, itemsize = 0;
  const int64_t *sizes = nullptr, *strides = nullptr;
  // Most tensors are contiguous, and then these two answer every question below without a loop.
  int64_t row_count = 1, contiguous_bytes = 0;

  View() = default;
  View(char* data, int64_t axes, int64_t itemsize, const int64_t* sizes, const int64_t* strides)
      : data(data), axes(axes), itemsize(itemsize), sizes(sizes), strides(strides) {
    if (axes == 0) return;
    bool contiguous = strides[axes - 1] == 1;
    for (int64_t axis = axes - 2; axis >= 0; row_count *= sizes[axis--]) {
      contiguous = contiguous && strides[axis] == row_count * width();
    }
    if (contiguous) contiguous_bytes = row_count * width() * itemsize;
  }

  int64_t width() const { return sizes[axes - 1]; }
  int64_t step(int64_t axis) const { return strides[axis] * itemsize; }
  int64_t rows() const { return row_count; }

  // Bytes from the first element to past the last, leaving out the axes that step by a multiple of `period`.
  int64_t span(int64_t period = 0) const {
    if (contiguous_bytes && period == 0) return contiguous_bytes;
    int64_t bytes = itemsize;
    for (int64_t axis = 0; axis < axes; ++axis) {
      if (period == 0 || step(axis) % period != 0) bytes += (sizes[axis] - 1) * step(axis);
    }
    return bytes;
  }

  // The leading axes, if two strides describe them.
  std::optional<Rows> as_rows() const {
    if (contiguous_bytes) return Rows{data, row_count == 1 ? 0 : width() * itemsize, 0, 1};
    Rows rows{data, 0, 0, 1};
    int64_t count = 1, outer_step = 0;
    for (int64_t axis = axes - 2; axis >= 0; count *= sizes[axis--]) {
      if (sizes[axis] == 1) continue;
      if (count == 1) {
        rows.stride = step(axis);
      } else if (rows.skip) {
        if (step(axis) != count / rows.run * outer_step) return std::nullopt;
      } else if (step(axis) != count * rows.stride) {
        outer_step = step(axis);
        rows.skip = outer_step - count * rows.stride;
        rows.run = count;
      }
    }
    return rows;
  }

  // The same, if each row is contiguous and aligned too.
  std::optional<Rows> as_aligned_rows() const {
    const std::optional<Rows> rows = as_rows();
    if (!rows || strides[axes - 1] != 1) return std::nullopt;
    return (reinterpret_cast<intptr_t>(data) | rows->stride | rows->skip) % kAlignment == 0 ? rows : std::nullopt;
  }

  // False only if no two elements share memory: each axis steps over all those with smaller steps.
  bool may_repeat() const {
    if (contiguous_bytes) return false;
    for (int64_t axis = 0; axis < axes; ++axis) {
      int64_t inside = 1;
      for (int64_t other = 0; other < axes; ++other) {
        if (other != axis && strides[other] <= strides[axis]) inside += (sizes[other] - 1) * strides[other];
      }
      if (sizes[axis] > 1 && strides[axis] < inside) return true;
    }
    return false;
  }
};

inline bool same_shape(const View& a, const View& b) {
  return std::equal(a.sizes, a.sizes + a.axes, b.sizes, b.sizes + b.axes);
}

// Whether each row of one is the same row of the other. They must have as many rows, of one width and type.
inline bool same_elements(const View& a, const View& b) {
  if (a.data != b.data || a.step(a.axes - 1) != b.step(b.axes - 1)) return false;
  if (same_shape(a, b) && std::equal(a.strides, a.strides + a.axes, b.strides)) return true;
  const std::optional<Rows> x = a.as_rows(), y = b.as_rows();
  return x && y && x->stride == y->stride && x->skip == y->skip && x->run == y->run;
}

// False only if the two share no byte. Slices of one tensor interleave, so it looks for a period in which each keeps to
// its own part.
inline bool may_overlap(const View& a, const View& b) {
  const int64_t distance = reinterpret_cast<intptr_t>(b.data) - reinterpret_cast<intptr_t>(a.data);
  if (distance >= 0 ? distance >= a.span() : -distance >= b.span()) return false;
  for (const View* view : {&a, &b}) {
    for (int64_t axis = 0; axis < view->axes; ++axis) {
      const int64_t period = view->step(axis);
      if (period == 0) continue;
      const int64_t phase = (distance % period + period) % period;
      if (phase >= a.span(period) && phase + b.span(period) <= period) return false;
    }
  }
  return true;
}

}  // namespace fp8
