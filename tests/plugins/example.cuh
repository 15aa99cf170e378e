#include "layer.cuh"

struct Settings {
    float gain;
};

template <class T> __global__ void mirror(const T* from, T* to, Tensor in, Settings s) {
    int at = thread_index(), x = at % in.w;
    if (at < in.n * in.c * in.h * in.w) store(to + at, s.gain * load(from + at - x + (in.w - 1 - x)));
}

template <class T> cudaError_t run(const Call& call) {
    Tensor in = call.inputs[0], out = call.outputs[0];
    return call.launch(mirror<T>, in.size(), in.as<T>(), out.as<T>(), in, call.settings<Settings>());
}

GRIDSIGHT_LAYER(Mirror, run);
