// What a layer's kernel is given, and how it makes itself known. Nothing here depends on TensorRT.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <vector>

#include "../half.cuh"

// Contiguous, on the device, with under 2^30 elements. Axes past its rank have the size 1.
struct Tensor {
    void* address;
    int n, c, h, w;

    template <class T> T* as() const { return static_cast<T*>(address); }
    int size() const { return n * c * h * w; }
};

struct Call {
    const Tensor* inputs;
    const Tensor* outputs;
    const int* words;
    cudaStream_t stream;

    // `Settings` lists the fields of the layer's Python class, in their order, as int or float.
    template <class Settings> Settings settings() const {
        Settings settings;
        std::memcpy(&settings, words, sizeof settings);
        return settings;
    }

    // At least `threads` threads, which tell themselves apart by `thread_index()`.
    template <class Kernel, class... Arguments> cudaError_t launch(Kernel kernel, int threads, Arguments... arguments) const {
        constexpr int BLOCK = 256;
        if (threads > 0) kernel<<<(threads + BLOCK - 1) / BLOCK, BLOCK, 0, stream>>>(arguments...);
        return cudaGetLastError();
    }
};

__device__ inline int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__host__ __device__ inline int groups(int count, int size) { return (count + size - 1) / size; }

// Takes the fastest-moving coordinate off a flat index.
__device__ inline int take(int& index, int size) {
    int rest = unsigned(index) / unsigned(size), coordinate = index - rest * size;
    index = rest;
    return coordinate;
}

// NaN gives `low`, so the result is always safe to index with.
__device__ inline float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }

// The four pixels round a point. Those outside the plane count as zero.
struct Bilinear {
    int offset, width;
    bool top, bottom, left, right;
    float down, across;

    __device__ Bilinear(float y, float x, int height, int width) : width(width) {
        y = clamp(y, -2, height + 1), x = clamp(x, -2, width + 1);
        int row = floorf(y), column = floorf(x);
        offset = row * width + column, down = y - row, across = x - column;
        top = row >= 0 && row < height, bottom = row >= -1 && row < height - 1;
        left = column >= 0 && column < width, right = column >= -1 && column < width - 1;
    }

    template <class T> __device__ float operator()(const T* plane) const {
        const T* at = plane + offset;
        float a = top && left ? load(at) : 0, b = top && right ? load(at + 1) : 0;
        float c = bottom && left ? load(at + width) : 0, d = bottom && right ? load(at + width + 1) : 0;
        float upper = fmaf(b - a, across, a), lower = fmaf(d - c, across, c);
        return fmaf(lower - upper, down, upper);
    }
};

struct LayerEntry {
    const char* name;
    cudaError_t (*in_float)(const Call&);
    cudaError_t (*in_half)(const Call&);
};

static std::vector<LayerEntry> layer_table;

// `run` is a `template <class T> cudaError_t run(const Call&)`, and `name` that of the layer's Python class.
#define GRIDSIGHT_LAYER(name, run) \
    static const bool listed_##name = (layer_table.push_back({"Gridsight" #name, run<float>, run<half>}), true)
