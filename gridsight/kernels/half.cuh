// FP16 storage without cuda_fp16.h, so that compiling needs no toolkit headers.
struct half {
    unsigned short bits;
};

__device__ inline float load(const float* from) { return *from; }

__device__ inline float load(const half* from) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(from->bits));
    return value;
}

__device__ inline void store(float* to, float value) { *to = value; }

__device__ inline void store(half* to, float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    to->bits = bits;
}
