// The one TensorRT plugin. library.py compiles it behind the layers' sources, and routing.py writes each node's spec.
// It needs no symbol of libnvinfer, so the library also loads where TensorRT is absent.
#include <NvInferRuntime.h>

#include <deque>
#include <new>
#include <string>

#include "layer.cuh"

using namespace nvinfer1;

namespace {

constexpr char VERSION[] = "1";  // of the spec, which engines store
constexpr int MAX_TENSORS = 8, MAX_RANK = 4;
enum Kind { REAL, COORDINATES, INDICES };

struct Spec {
    int inputs, outputs;
    int kinds[MAX_TENSORS];                 // the inputs', then the outputs'
    int shapes[MAX_TENSORS][1 + MAX_RANK];  // each output's rank and sizes; -1-k is the first axis of input k
    int settings[32];
};

class Plugin final : public IPluginV2DynamicExt {
public:
    Plugin(const LayerEntry& layer, const Spec& spec) : layer(layer), spec(spec) {}

    const char* getPluginType() const noexcept override { return layer.name; }
    const char* getPluginVersion() const noexcept override { return VERSION; }
    const char* getPluginNamespace() const noexcept override { return space.c_str(); }
    void setPluginNamespace(const char* name) noexcept override { space = name; }

    int32_t initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    void destroy() noexcept override { delete this; }
    size_t getSerializationSize() const noexcept override { return sizeof spec; }
    void serialize(void* to) const noexcept override { std::memcpy(to, &spec, sizeof spec); }

    IPluginV2DynamicExt* clone() const noexcept override {
        auto* copy = new (std::nothrow) Plugin(layer, spec);
        if (copy) copy->space = space;
        return copy;
    }

    int32_t getNbOutputs() const noexcept override { return spec.outputs; }

    DataType getOutputDataType(int32_t index, const DataType* inputs, int32_t) const noexcept override {
        return type_at(spec.inputs + index, inputs[0]);
    }

    DimsExprs getOutputDimensions(int32_t index, const DimsExprs* inputs, int32_t, IExprBuilder& builder) noexcept override {
        DimsExprs shape{};
        shape.nbDims = spec.shapes[index][0];
        for (int axis = 0; axis < shape.nbDims; ++axis) {
            int size = spec.shapes[index][1 + axis];
            shape.d[axis] = size < 0 ? inputs[-1 - size].d[0] : builder.constant(size);
        }
        return shape;
    }

    bool supportsFormatCombination(int32_t position, const PluginTensorDesc* tensors, int32_t, int32_t) noexcept override {
        DataType real = tensors[0].type;
        return (real == DataType::kFLOAT || real == DataType::kHALF) &&
               tensors[position].format == TensorFormat::kLINEAR && tensors[position].type == type_at(position, real);
    }

    void configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*, int32_t) noexcept override {}
    size_t getWorkspaceSize(const PluginTensorDesc*, int32_t, const PluginTensorDesc*, int32_t) const noexcept override { return 0; }

    int32_t enqueue(const PluginTensorDesc* input_descs, const PluginTensorDesc* output_descs, const void* const* inputs,
                    void* const* outputs, void*, cudaStream_t stream) noexcept override {
        Tensor tensors[MAX_TENSORS];
        for (int i = 0; i < spec.inputs + spec.outputs; ++i) {
            bool is_input = i < spec.inputs;
            const Dims& dims = is_input ? input_descs[i].dims : output_descs[i - spec.inputs].dims;
            int sizes[MAX_RANK] = {1, 1, 1, 1};
            int64_t elements = 1;
            for (int axis = 0; axis < dims.nbDims && axis < MAX_RANK; ++axis) elements *= sizes[axis] = dims.d[axis];
            if (elements >= 1 << 30) return cudaErrorInvalidValue;
            void* address = is_input ? const_cast<void*>(inputs[i]) : outputs[i - spec.inputs];
            tensors[i] = {address, sizes[0], sizes[1], sizes[2], sizes[3]};
        }
        Call call{tensors, tensors + spec.inputs, spec.settings, stream};
        return input_descs[0].type == DataType::kHALF ? layer.in_half(call) : layer.in_float(call);
    }

private:
    // FP16 holds whole numbers only up to 2048, so positions never follow the engine's precision.
    DataType type_at(int position, DataType real) const {
        int kind = spec.kinds[position];
        return kind == INDICES ? DataType::kINT32 : kind == COORDINATES ? DataType::kFLOAT : real;
    }

    LayerEntry layer;
    Spec spec;
    std::string space;
};

class Creator final : public IPluginCreator {
public:
    explicit Creator(const LayerEntry& layer) : layer(layer) {}

    const char* getPluginName() const noexcept override { return layer.name; }
    const char* getPluginVersion() const noexcept override { return VERSION; }
    const char* getPluginNamespace() const noexcept override { return space.c_str(); }
    void setPluginNamespace(const char* name) noexcept override { space = name; }
    const PluginFieldCollection* getFieldNames() noexcept override { return &fields; }

    IPluginV2* createPlugin(const char* name, const PluginFieldCollection* given) noexcept override {
        int words[sizeof(Spec) / sizeof(int)];
        if (given->nbFields != 1 || given->fields[0].length * sizeof(int) != sizeof words) return nullptr;
        const PluginField& field = given->fields[0];
        for (int i = 0; i < field.length; ++i) {
            // TensorRT 10 may pass ONNX's integers at their full width.
            words[i] = field.type == PluginFieldType::kINT32 ? static_cast<const int32_t*>(field.data)[i]
                                                             : static_cast<const int64_t*>(field.data)[i];
        }
        return deserializePlugin(name, words, sizeof words);
    }

    IPluginV2* deserializePlugin(const char*, const void* data, size_t size) noexcept override {
        Spec spec;
        if (size != sizeof spec) return nullptr;
        std::memcpy(&spec, data, size);
        auto* plugin = new (std::nothrow) Plugin(layer, spec);
        if (plugin) plugin->setPluginNamespace(space.c_str());
        return plugin;
    }

private:
    LayerEntry layer;
    std::string space;
    PluginField spec_field{"spec", nullptr, PluginFieldType::kINT32, sizeof(Spec) / sizeof(int)};
    PluginFieldCollection fields{1, &spec_field};
};

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// Returns the name of a layer that TensorRT refused, or null.
EXPORT const char* gridsight_register(IPluginRegistry* registry) {
    auto* creators = new std::deque<Creator>;  // the registry uses them until the process ends
    for (const LayerEntry& layer : layer_table) {
        creators->emplace_back(layer);
        if (!registry->registerCreator(creators->back(), "")) return layer.name;
    }
    return nullptr;
}

// Runs a layer without an engine, for benchmarks and memory checks. Returns a cudaError_t.
EXPORT int gridsight_launch(const char* name, int in_half, const Tensor* inputs, const Tensor* outputs,
                            const int* settings, cudaStream_t stream) {
    for (const LayerEntry& layer : layer_table) {
        if (std::strcmp(layer.name, name) == 0) return (in_half ? layer.in_half : layer.in_float)({inputs, outputs, settings, stream});
    }
    return cudaErrorSymbolNotFound;
}
