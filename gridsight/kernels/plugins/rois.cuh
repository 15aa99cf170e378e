// Fixed-size pieces of a feature map, one for each box. The twins are in rois.py.
#include "layer.cuh"

namespace rois {

constexpr int CHANNELS = 4;     // a thread's share: they have one geometry, and their loads overlap in time
constexpr float FAR = 1 << 22;  // boxes are clamped to this, where whole numbers are still exact

// A thread's cell of the output, and the box that it belongs to.
struct Cell {
    int x, y, channel, roi, image;
    float x1, y1, x2, y2;

    __device__ Cell(const float* boxes, Tensor in, Tensor out) {
        int index = thread_index();
        x = take(index, out.w), y = take(index, out.h), channel = take(index, groups(out.c, CHANNELS)) * CHANNELS;
        roi = index;
        const float* box = boxes + 5 * min(roi, out.n - 1);
        image = box[0] >= 0 && box[0] < in.n ? int(box[0]) : -1;
        x1 = box[1], y1 = box[2], x2 = box[3], y2 = box[4];
    }

    template <class T> __device__ const T* plane(const T* from, Tensor in, int c) const {
        return from + (image * in.c + min(channel + c, in.c - 1)) * in.h * in.w;
    }

    template <class T> __device__ void write(T* to, Tensor out, const float* values) const {
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
            if (channel + c < out.c) store(to + ((roi * out.c + channel + c) * out.h + y) * out.w + x, values[c]);
        }
    }
};

struct PoolSettings {
    int height, width;
    float scale;
};

struct Bin {
    int start, end;

    __device__ Bin(float low, float high, float scale, int bin, int bins, int size) {
        float first = roundf(clamp(low * scale, -FAR, FAR)), last = roundf(clamp(high * scale, -FAR, FAR));
        float step = fmaxf(last - first + 1, 1) / bins;
        start = clamp(floorf(bin * step) + first, 0, size), end = clamp(ceilf((bin + 1) * step) + first, 0, size);
    }
};

template <class T>
__global__ void pool(const T* __restrict__ from, const float* __restrict__ boxes, T* __restrict__ to, Tensor in,
                     Tensor out, PoolSettings s) {
    Cell cell(boxes, in, out);
    if (cell.roi >= out.n) return;
    Bin rows(cell.y1, cell.y2, s.scale, cell.y, out.h, in.h), columns(cell.x1, cell.x2, s.scale, cell.x, out.w, in.w);
    float best[CHANNELS] = {};
    if (cell.image >= 0 && rows.start < rows.end && columns.start < columns.end) {
        const T* planes[CHANNELS];
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) best[c] = -INFINITY, planes[c] = cell.plane(from, in, c);
        for (int row = rows.start; row < rows.end; ++row) {
#pragma unroll 1
            for (int at = row * in.w + columns.start; at < row * in.w + columns.end; ++at) {
#pragma unroll
                for (int c = 0; c < CHANNELS; ++c) best[c] = fmaxf(best[c], load(planes[c] + at));
            }
        }
    }
    cell.write(to, out, best);
}

struct CropSettings {
    int height, width;
    float scale;
    int normalized;
    float fill;
};

// The first and the last sample lie exactly on the box's edges, so a box that ends on the last pixel stays inside.
__device__ inline float sample_at(float low, float high, int index, int count) {
    if (count == 1) return (low + high) / 2;
    return index == count - 1 ? high : low + index * ((high - low) / (count - 1));
}

template <class T>
__global__ void crop(const T* __restrict__ from, const float* __restrict__ boxes, T* __restrict__ to, Tensor in,
                     Tensor out, CropSettings s) {
    Cell cell(boxes, in, out);
    if (cell.roi >= out.n) return;
    float scale_y = s.normalized ? in.h - 1 : s.scale, scale_x = s.normalized ? in.w - 1 : s.scale;
    float y = sample_at(cell.y1 * scale_y, cell.y2 * scale_y, cell.y, out.h);
    float x = sample_at(cell.x1 * scale_x, cell.x2 * scale_x, cell.x, out.w);
    bool inside = cell.image >= 0 && y >= 0 && y <= in.h - 1 && x >= 0 && x <= in.w - 1;
    Bilinear sample(y, x, in.h, in.w);
    float values[CHANNELS];
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) values[c] = inside ? sample(cell.plane(from, in, c)) : s.fill;
    cell.write(to, out, values);
}

template <class T, class Settings, class Kernel> cudaError_t run(const Call& call, Kernel kernel) {
    Tensor in = call.inputs[0], out = call.outputs[0];
    return call.launch(kernel, out.n * groups(out.c, CHANNELS) * out.h * out.w, in.as<T>(), call.inputs[1].as<float>(),
                       out.as<T>(), in, out, call.settings<Settings>());
}

template <class T> cudaError_t run_pool(const Call& call) { return run<T, PoolSettings>(call, pool<T>); }
template <class T> cudaError_t run_crop(const Call& call) { return run<T, CropSettings>(call, crop<T>); }

GRIDSIGHT_LAYER(MaxRoiPool, run_pool);
GRIDSIGHT_LAYER(CropAndResize, run_crop);

}  // namespace rois
