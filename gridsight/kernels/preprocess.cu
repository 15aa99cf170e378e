// Any mix of pictures to the network's input: rotate, crop, convert colour, resize, pad, normalise.
// The resize is Pillow's: fixed-point taps, rows first, rounded to 8 bits between the passes.
#include "half.cuh"

enum Format { BGR, RGB, GRAY, NV12, I420 };
enum Filter { LANCZOS, BILINEAR, NEAREST };

constexpr int WEIGHT_BITS = 22, COLOR_BITS = 10;
constexpr int TILE = 32;          // a block makes TILE x TILE outputs
constexpr int BLOCK_ROWS = 8;     // its threads are TILE x BLOCK_ROWS
constexpr int PER_THREAD = TILE / BLOCK_ROWS;
constexpr int CHUNK = 40, SPAN = 96;  // source rows and columns in shared memory; halving takes 76 of each
constexpr int ROWS = CHUNK / BLOCK_ROWS;  // a thread's share of them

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
    int yuv_to_rgb[3][4];          // in fixed point, with the rounding in the last column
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

template <Format FORMAT>
__device__ inline unsigned fetch(const Source& source, int x, int y) {
    const unsigned char* pixel = source.planes[0] + unsigned(y * source.pitches[0] + (FORMAT <= RGB ? 3 * x : x));
    if (FORMAT == BGR) return pixel[2] | pixel[1] << 8 | pixel[0] << 16;
    if (FORMAT == RGB) return pixel[0] | pixel[1] << 8 | pixel[2] << 16;
    if (FORMAT == GRAY) return pixel[0] * 0x010101u;

    const unsigned char* chroma =
        source.planes[1] + unsigned((y >> 1) * source.pitches[1] + (FORMAT == NV12 ? x & ~1 : x >> 1));
    const int luma = pixel[0], u = chroma[0];
    const int v = FORMAT == NV12 ? chroma[1] : source.planes[2][unsigned((y >> 1) * source.pitches[2] + (x >> 1))];
    int rgb[3];
    for (int c = 0; c < 3; ++c) {
        const int* m = source.yuv_to_rgb[c];
        rgb[c] = (m[0] * luma + m[1] * u + m[2] * v + m[3]) >> COLOR_BITS;
    }
    return pack(rgb[0], rgb[1], rgb[2]);
}

template <Format FORMAT>
__device__ inline void fetch_block(unsigned (*pixels)[SPAN], const Source& source, int column, int column_count,
                                   int row, int row_count) {
    int x[ROWS], y[ROWS];
    for (int i = 0; i < ROWS; ++i) {
        // Rows past the last repeat it, so that the loads need no branch and overlap.
        const int upright_y = row + min(int(threadIdx.y) + i * BLOCK_ROWS, row_count - 1);
        x[i] = source.stored_x[0] + source.stored_x[1] * column + source.stored_x[2] * upright_y;
        y[i] = source.stored_y[0] + source.stored_y[1] * column + source.stored_y[2] * upright_y;
    }
    for (int c = threadIdx.x; c < column_count; c += TILE) {
#pragma unroll
        for (int i = 0; i < ROWS; ++i)
            pixels[threadIdx.y + i * BLOCK_ROWS][c] =
                fetch<FORMAT>(source, x[i] + source.stored_x[1] * c, y[i] + source.stored_y[1] * c);
    }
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

// The first pass, for the tile's columns and up to CHUNK source rows.
__device__ inline void resize_rows(unsigned (*resized)[TILE], unsigned (*pixels)[SPAN], const Source& source,
                                   const Taps& across, int left, int row, int row_count) {
    const int x = left + threadIdx.x;
    const Range columns = across.reach(left, left + TILE), mine = across.reach(x, x + 1);
    Sum sums[ROWS];
    for (int column = columns.begin; column < columns.end; column += SPAN) {
        const int count = min(SPAN, columns.end - column);
        switch (source.format) {
            case BGR: fetch_block<BGR>(pixels, source, column, count, row, row_count); break;
            case RGB: fetch_block<RGB>(pixels, source, column, count, row, row_count); break;
            case GRAY: fetch_block<GRAY>(pixels, source, column, count, row, row_count); break;
            case NV12: fetch_block<NV12>(pixels, source, column, count, row, row_count); break;
            default: fetch_block<I420>(pixels, source, column, count, row, row_count);
        }
        __syncwarp();  // a warp is one threadIdx.y, and reads only the rows that it wrote
        for (int c = max(mine.begin, column); c < min(mine.end, column + SPAN); ++c) {
            const int weight = across.weight(x, c - mine.begin);
#pragma unroll
            for (int i = 0; i < ROWS; ++i) sums[i].add(pixels[threadIdx.y + i * BLOCK_ROWS][c - column], weight);
        }
        __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i) resized[threadIdx.y + i * BLOCK_ROWS][threadIdx.x] = sums[i].pixel();
}

// Grid: (tiles across, tiles down, pictures). `mix` is channels x 4: each channel's weights for R, G, B and 1.
template <typename T>
__device__ void preprocess(const Source* __restrict__ sources, const int* __restrict__ tables, const float* mix,
                           T* input, int channels, int width, int height) {
    __shared__ unsigned pixels[CHUNK][SPAN];
    __shared__ unsigned resized_rows[CHUNK][TILE];

    const Source& source = sources[blockIdx.z];
    const Taps across{tables + source.tables[0], source.axes[0].size, source.axes[0].padding};
    const Taps down{tables + source.tables[1], source.axes[1].size, source.axes[1].padding};
    const int left = blockIdx.x * TILE, top = blockIdx.y * TILE;
    const int x = left + threadIdx.x;
    const Range rows = down.reach(top, top + TILE);

    Sum outputs[PER_THREAD];
    for (int row = rows.begin; row < rows.end; row += CHUNK) {
        resize_rows(resized_rows, pixels, source, across, left, row, min(CHUNK, rows.end - row));
        __syncthreads();
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) {
            const int y = top + threadIdx.y + i * BLOCK_ROWS;
            const Range my_rows = down.reach(y, y + 1);
            for (int r = max(my_rows.begin, row); r < min(my_rows.end, row + CHUNK); ++r)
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
    extern "C" __global__ void __launch_bounds__(TILE * BLOCK_ROWS, 4)                                    \
        name(const Source* sources, const int* tables, const float* mix, T* input, int channels, int width, \
             int height) {                                                                                \
        preprocess(sources, tables, mix, input, channels, width, height);                                 \
    }
PREPROCESS(preprocess_float32, float)
PREPROCESS(preprocess_float16, half)
