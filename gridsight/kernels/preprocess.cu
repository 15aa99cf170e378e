// Any mix of pictures to the network's input: rotate, crop, convert colour, resize, pad, normalise.
// The resize is Pillow's: fixed-point taps, rows first, rounded to 8 bits between the passes.
#include "half.cuh"

enum Format { BGR, RGB, GRAY, NV12, I420 };
enum Filter { LANCZOS, BILINEAR, NEAREST };

constexpr int WEIGHT_BITS = 22;
constexpr int TILE = 32;          // a block makes TILE x TILE outputs, from TILE source rows at a time
constexpr int BLOCK_ROWS = 8;     // its threads are TILE x BLOCK_ROWS
constexpr int PER_THREAD = TILE / BLOCK_ROWS;
constexpr int SPAN = 96;          // source columns in shared memory at a time

struct Axis {
    int source_size, size, padding, taps;
};

// Packed by preprocess_gpu.py.
struct Source {
    const unsigned char* planes[3];
    int pitches[3];
    int tables[2];  // per axis, where its table starts: first[size], count[size], weights[taps][size]
    int format;
    Axis axes[2];
    int stored_x[3], stored_y[3];  // stored coordinate = [0] + [1] * x + [2] * y of the upright crop
    float yuv_to_rgb[3][4];
};

__device__ inline float tap_weight(int filter, float distance) {
    float x = fabsf(distance);
    if (filter == BILINEAR) return fmaxf(1 - x, 0);
    if (x >= 3) return 0;
    if (x < 1e-6f) return 1;
    constexpr float PI = 3.14159265358979f;
    return 3 * sinpif(x) * sinpif(x / 3) / (PI * PI * x * x);
}

// Grid: (outputs / block, 2 axes, pictures).
extern "C" __global__ void resize_taps(const Source* sources, int* tables, int filter) {
    const Axis axis = sources[blockIdx.z].axes[blockIdx.y];
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= axis.size) return;
    int* table = tables + sources[blockIdx.z].tables[blockIdx.y] + i;
    int* weights = table + 2 * axis.size;
    if (filter == NEAREST) {
        table[0] = (2LL * i + 1) * axis.source_size / (2 * axis.size);
        table[axis.size] = 1;
        weights[0] = 1 << WEIGHT_BITS;
        return;
    }
    const double scale = double(axis.source_size) / axis.size;
    const double widening = filter == LANCZOS && scale > 1 ? scale : 1;
    const double support = filter == LANCZOS ? 3 * widening : 1;
    const double center = (i + 0.5) * scale;
    const int first = max(int(center - support + 0.5), 0);
    const int count = min(min(int(center + support + 0.5), axis.source_size) - first, axis.taps);
    const float offset = first - center + 0.5, step = 1 / widening;
    float sum = 0;
    for (int k = 0; k < count; ++k) sum += tap_weight(filter, (offset + k) * step);
    for (int k = 0; k < count; ++k)
        weights[k * axis.size] = __float2int_rn(tap_weight(filter, (offset + k) * step) / sum * (1 << WEIGHT_BITS));
    table[0] = first;
    table[axis.size] = count;
}

__device__ inline unsigned pack(int red, int green, int blue) {
    return min(max(red, 0), 255) | min(max(green, 0), 255) << 8 | min(max(blue, 0), 255) << 16;
}

__device__ inline unsigned fetch(const Source& source, int upright_x, int upright_y) {
    const int x = source.stored_x[0] + source.stored_x[1] * upright_x + source.stored_x[2] * upright_y;
    const int y = source.stored_y[0] + source.stored_y[1] * upright_x + source.stored_y[2] * upright_y;
    const unsigned char* row = source.planes[0] + (long long)y * source.pitches[0];
    if (source.format == BGR) return row[3 * x + 2] | row[3 * x + 1] << 8 | row[3 * x] << 16;
    if (source.format == RGB) return row[3 * x] | row[3 * x + 1] << 8 | row[3 * x + 2] << 16;
    if (source.format == GRAY) return row[x] * 0x010101u;

    const unsigned char* chroma = source.planes[1] + (y >> 1) * source.pitches[1];
    const bool interleaved = source.format == NV12;
    const float luma = row[x];
    const float u = interleaved ? chroma[x & ~1] : chroma[x >> 1];
    const float v = interleaved ? chroma[x | 1] : source.planes[2][(y >> 1) * source.pitches[2] + (x >> 1)];
    int rgb[3];
    for (int c = 0; c < 3; ++c) {
        const float* m = source.yuv_to_rgb[c];
        rgb[c] = __float2int_rn(fmaf(m[0], luma, fmaf(m[1], u, fmaf(m[2], v, m[3]))));
    }
    return pack(rgb[0], rgb[1], rgb[2]);
}

struct Sum {
    int red = 1 << (WEIGHT_BITS - 1), green = red, blue = red;

    __device__ void add(unsigned pixel, int weight) {
        red += int(pixel & 255) * weight;
        green += int(pixel >> 8 & 255) * weight;
        blue += int(pixel >> 16) * weight;
    }
    __device__ unsigned pixel() const { return pack(red >> WEIGHT_BITS, green >> WEIGHT_BITS, blue >> WEIGHT_BITS); }
};

struct Range {
    int begin, end;
};

// One axis's taps, addressed by coordinates of the network's input.
struct Taps {
    const int* table;
    int size, padding;

    // The source coordinates that outputs begin..end-1 read: none, if all of them are padding.
    __device__ Range reach(int begin, int end) const {
        const int first = max(begin - padding, 0), last = min(end - padding, size) - 1;
        if (first > last) return {0, 0};
        return {table[first], table[last] + table[size + last]};
    }
    __device__ int weight(int output, int tap) const { return table[(2 + tap) * size + output - padding]; }
};

// Grid: (tiles across, tiles down, pictures). `mix` is channels x 4: each channel's weights for R, G, B and 1.
template <typename T>
__device__ void preprocess(const Source* sources, const int* tables, const float* mix, T* input, int channels,
                           int width, int height) {
    __shared__ unsigned pixels[TILE][SPAN];
    __shared__ unsigned resized_rows[TILE][TILE];

    const Source source = sources[blockIdx.z];
    const Taps across{tables + source.tables[0], source.axes[0].size, source.axes[0].padding};
    const Taps down{tables + source.tables[1], source.axes[1].size, source.axes[1].padding};
    const int left = blockIdx.x * TILE, top = blockIdx.y * TILE;
    const int x = left + threadIdx.x;
    const Range columns = across.reach(left, left + TILE), rows = down.reach(top, top + TILE);
    const Range my_columns = across.reach(x, x + 1);

    Sum outputs[PER_THREAD];
    for (int row = rows.begin; row < rows.end; row += TILE) {
        const int row_count = min(TILE, rows.end - row);
        Sum sums[PER_THREAD];
        for (int column = columns.begin; column < columns.end; column += SPAN) {
            const int column_count = min(SPAN, columns.end - column);
            for (int c = threadIdx.x; c < column_count; c += TILE) {
#pragma unroll
                for (int i = 0; i < PER_THREAD; ++i) {
                    // Rows past the last repeat it, so that the loads need no branch and overlap.
                    const int r = threadIdx.y + i * BLOCK_ROWS;
                    pixels[r][c] = fetch(source, column + c, row + min(r, row_count - 1));
                }
            }
            __syncthreads();
            for (int c = max(my_columns.begin, column); c < min(my_columns.end, column + SPAN); ++c) {
                const int weight = across.weight(x, c - my_columns.begin);
#pragma unroll
                for (int i = 0; i < PER_THREAD; ++i) sums[i].add(pixels[threadIdx.y + i * BLOCK_ROWS][c - column], weight);
            }
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) resized_rows[threadIdx.y + i * BLOCK_ROWS][threadIdx.x] = sums[i].pixel();
        __syncthreads();
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) {
            const int y = top + threadIdx.y + i * BLOCK_ROWS;
            const Range my_rows = down.reach(y, y + 1);
            for (int r = max(my_rows.begin, row); r < min(my_rows.end, row + TILE); ++r)
                outputs[i].add(resized_rows[r - row][threadIdx.x], down.weight(y, r - my_rows.begin));
        }
        __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        const int y = top + threadIdx.y + i * BLOCK_ROWS;
        if (x >= width || y >= height) continue;
        const unsigned pixel = outputs[i].pixel();  // black where no tap reached: the padding
        const float red = pixel & 255, green = pixel >> 8 & 255, blue = pixel >> 16;
        for (int c = 0; c < channels; ++c) {
            const float* m = mix + 4 * c;
            store(input + ((long long)(blockIdx.z * channels + c) * height + y) * width + x,
                  m[0] * red + m[1] * green + m[2] * blue + m[3]);
        }
    }
}

#define PREPROCESS(name, T)                                                                               \
    extern "C" __global__ void __launch_bounds__(TILE * BLOCK_ROWS)                                       \
        name(const Source* sources, const int* tables, const float* mix, T* input, int channels, int width, \
             int height) {                                                                                \
        preprocess(sources, tables, mix, input, channels, width, height);                                 \
    }
PREPROCESS(preprocess_float32, float)
PREPROCESS(preprocess_float16, half)
