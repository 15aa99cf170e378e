// The cost volume of FlowNet and PWC-Net. The twin is in correlation.py.
#include "layer.cuh"

namespace correlation {

constexpr int SHIFTS = 9;  // a thread's share of a row of displacements, which reuses each value of the first map

struct Settings {
    int max_displacement, pad, kernel, stride1, stride2;
};

template <class T>
__global__ void correlate(const T* __restrict__ first, const T* __restrict__ second, T* __restrict__ to, Tensor in,
                          Tensor out, Settings s) {
    int radius = s.max_displacement / s.stride2, side = 2 * radius + 1, area = in.h * in.w;
    int index = thread_index(), x = take(index, out.w);
    // Displacements move faster than rows, so that the threads of a block share rows in the cache.
    int shift_x = take(index, groups(side, SHIFTS)) * SHIFTS, shift_y = take(index, side);
    int y = take(index, out.h), image = index;
    if (image >= in.n) return;
    int top = y * s.stride1 + s.max_displacement - s.pad, left = x * s.stride1 + s.max_displacement - s.pad;

    float sums[SHIFTS] = {};
    for (int row = max(top, 0); row < min(top + s.kernel, in.h); ++row) {
        int other_row = row + (shift_y - radius) * s.stride2;
        if (other_row < 0 || other_row >= in.h) continue;
        for (int column = max(left, 0); column < min(left + s.kernel, in.w); ++column) {
            int other_column = column + (shift_x - radius) * s.stride2;
            bool inside[SHIFTS];
#pragma unroll
            for (int d = 0; d < SHIFTS; ++d) {
                inside[d] = shift_x + d < side && unsigned(other_column + d * s.stride2) < unsigned(in.w);
            }
            const T* a = first + image * in.c * area + row * in.w + column;
            const T* b = second + image * in.c * area + other_row * in.w + other_column;
#pragma unroll 2
            for (int c = 0; c < in.c; ++c, a += area, b += area) {
                float value = load(a);
#pragma unroll
                for (int d = 0; d < SHIFTS; ++d) sums[d] = fmaf(value, inside[d] ? load(b + d * s.stride2) : 0, sums[d]);
            }
        }
    }
    float share = 1.0f / (s.kernel * s.kernel * in.c);
#pragma unroll
    for (int d = 0; d < SHIFTS; ++d) {
        int channel = shift_y * side + shift_x + d;
        if (shift_x + d < side) store(to + ((image * out.c + channel) * out.h + y) * out.w + x, sums[d] * share);
    }
}

template <class T> cudaError_t run(const Call& call) {
    Tensor first = call.inputs[0], second = call.inputs[1], out = call.outputs[0];
    Settings s = call.settings<Settings>();
    if (second.n != first.n) return cudaErrorInvalidValue;
    int side = 2 * (s.max_displacement / s.stride2) + 1;
    return call.launch(correlate<T>, out.n * out.h * side * groups(side, SHIFTS) * out.w, first.as<T>(),
                       second.as<T>(), out.as<T>(), first, out, s);
}

GRIDSIGHT_LAYER(Correlation, run);

}  // namespace correlation
