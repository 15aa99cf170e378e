// Max pooling with its argmax mask, and the unpooling that takes the mask. The twins are in pooling.py.
#include "layer.cuh"

namespace pooling {

constexpr int PLANES = 4;  // a thread's share: they have one window, and their loads overlap in time

struct Window {
    int height, width, stride_y, stride_x, pad_top, pad_left, pad_bottom, pad_right;
};

struct PoolSettings {
    Window window;
    int dilation_y, dilation_x;
};

template <class T>
__global__ void pool(const T* __restrict__ from, T* __restrict__ to, int* __restrict__ mask, Tensor in, Tensor out,
                     PoolSettings s) {
    int index = thread_index(), planes = in.n * in.c, area = in.h * in.w;
    int x = take(index, out.w), y = take(index, out.h), first = index * PLANES;
    if (first >= planes) return;
    int top = y * s.window.stride_y - s.window.pad_top, left = x * s.window.stride_x - s.window.pad_left;
    int bottom = min(top + (s.window.height - 1) * s.dilation_y + 1, in.h);
    int right = min(left + (s.window.width - 1) * s.dilation_x + 1, in.w);
    while (top < 0) top += s.dilation_y;
    while (left < 0) left += s.dilation_x;

    float best[PLANES];
    int where[PLANES], start[PLANES];
#pragma unroll
    for (int p = 0; p < PLANES; ++p) {
        start[p] = min(first + p, planes - 1) * area;
        best[p] = -INFINITY, where[p] = start[p] + top * in.w + left;
    }
    for (int row = top; row < bottom; row += s.dilation_y) {
#pragma unroll 1
        for (int column = left; column < right; column += s.dilation_x) {
#pragma unroll
            for (int p = 0; p < PLANES; ++p) {
                int at = start[p] + row * in.w + column;
                float value = load(from + at);
                // The first of equals wins, and so does the first NaN.
                if (!(value <= best[p]) && best[p] == best[p]) best[p] = value, where[p] = at;
            }
        }
    }
#pragma unroll
    for (int p = 0; p < PLANES; ++p) {
        int at = ((first + p) * out.h + y) * out.w + x;
        if (first + p < planes) store(to + at, best[p]), mask[at] = where[p];
    }
}

template <class T> cudaError_t run_pool(const Call& call) {
    Tensor in = call.inputs[0], out = call.outputs[0];
    return call.launch(pool<T>, groups(in.n * in.c, PLANES) * out.h * out.w, in.as<T>(), out.as<T>(),
                       call.outputs[1].as<int>(), in, out, call.settings<PoolSettings>());
}

// Windows that overlap can name one pixel. Only the last of them writes it, so that every run gives one result.
__device__ inline bool named_later(const int* mask, int at, Tensor in, int reach_y, int reach_x) {
    int index = at, x = take(index, in.w), y = take(index, in.h);
    for (int down = 0; down <= min(reach_y, in.h - 1 - y); ++down) {
        for (int across = down ? -min(reach_x, x) : 1; across <= min(reach_x, in.w - 1 - x); ++across) {
            if (mask[at + down * in.w + across] == mask[at]) return true;
        }
    }
    return false;
}

template <class T>
__global__ void unpool(const T* __restrict__ from, const int* __restrict__ mask, T* __restrict__ to, Tensor in,
                       int size, int reach_y, int reach_x) {
    constexpr int WARP = 32;
    int count = in.n * in.c * in.h * in.w, first = thread_index() / WARP * WARP * PLANES + thread_index() % WARP;
    T values[PLANES];
    int targets[PLANES];
#pragma unroll
    for (int p = 0; p < PLANES; ++p) {
        int at = min(first + p * WARP, count - 1);
        values[p] = from[at], targets[p] = mask[at];
    }
#pragma unroll
    for (int p = 0; p < PLANES; ++p) {
        int at = first + p * WARP;
        if (at >= count || targets[p] < 0 || targets[p] >= size) continue;
        if (!(reach_y || reach_x) || !named_later(mask, at, in, reach_y, reach_x)) to[targets[p]] = values[p];
    }
}

template <class T> cudaError_t run_unpool(const Call& call) {
    Tensor in = call.inputs[0], mask = call.inputs[1], out = call.outputs[0];
    Window window = call.settings<Window>();
    if (mask.n != in.n) return cudaErrorInvalidValue;
    if (cudaError_t error = cudaMemsetAsync(out.address, 0, out.size() * sizeof(T), call.stream)) return error;
    return call.launch(unpool<T>, groups(in.size(), 32 * PLANES) * 32, in.as<T>(), mask.as<int>(), out.as<T>(), in,
                       out.size(), (window.height - 1) / window.stride_y, (window.width - 1) / window.stride_x);
}

GRIDSIGHT_LAYER(MaxPoolWithMask, run_pool);
GRIDSIGHT_LAYER(MaxUnpool, run_unpool);

}  // namespace pooling
