// Reads a feature map at the points of a grid. The twin is in grid_sample.py.
#include "layer.cuh"

namespace grid_sample {

constexpr int CHANNELS = 8;  // a thread's share: they have one point, and their loads overlap in time
enum Mode { BILINEAR, NEAREST };
enum Padding { ZEROS, BORDER, REFLECTION };

struct Settings {
    int mode, padding, align_corners;
};

__device__ inline float to_pixels(float position, int size, Settings s) {
    position = s.align_corners ? (position + 1) / 2 * (size - 1) : ((position + 1) * size - 1) / 2;
    if (s.padding == REFLECTION) {
        float low = s.align_corners ? 0 : -0.5f, span = s.align_corners ? size - 1 : size;
        float phase = fmodf(fabsf(position - low), 2 * span);
        position = low + fminf(phase, 2 * span - phase);
    }
    if (s.padding != ZEROS) position = clamp(position, 0, size - 1);
    return s.mode == NEAREST ? rintf(clamp(position, -1, size)) : position;
}

template <class T, Mode mode>
__global__ void sample(const T* __restrict__ from, const float* __restrict__ grid, T* __restrict__ to, Tensor in,
                       int points, Settings s) {
    int index = thread_index(), area = in.h * in.w;
    int point = take(index, points), first = take(index, groups(in.c, CHANNELS)) * CHANNELS, image = index;
    if (image >= in.n) return;
    const float* position = grid + 2 * (image * points + point);
    Bilinear around(to_pixels(position[1], in.h, s), to_pixels(position[0], in.w, s), in.h, in.w);
    float values[CHANNELS];
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
        const T* plane = from + (image * in.c + min(first + c, in.c - 1)) * area;
        values[c] = mode == BILINEAR ? around(plane) : around.top && around.left ? load(plane + around.offset) : 0;
    }
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
        if (first + c < in.c) store(to + (image * in.c + first + c) * points + point, values[c]);
    }
}

template <class T> cudaError_t run(const Call& call) {
    Tensor in = call.inputs[0], grid = call.inputs[1], out = call.outputs[0];
    Settings s = call.settings<Settings>();
    if (grid.n != in.n) return cudaErrorInvalidValue;
    return call.launch(s.mode == NEAREST ? sample<T, NEAREST> : sample<T, BILINEAR>,
                       in.n * groups(in.c, CHANNELS) * out.h * out.w, in.as<T>(), grid.as<float>(), out.as<T>(), in,
                       out.h * out.w, s);
}

GRIDSIGHT_LAYER(GridSample, run);

}  // namespace grid_sample
