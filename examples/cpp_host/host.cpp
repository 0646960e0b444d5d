// Runs a standalone edge-uq file with ONNX Runtime, and no code of edge-uq's.
//
//   host MODEL.onnx [IMAGE]...
//
// It first runs the self-test in the file's metadata, and goes no further if that fails. For each image file it then
// prints the verdict, the label, the confidence and the reasons. libvips reads the files.

#include <onnxruntime_cxx_api.h>
#include <vips/vips8>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

using nlohmann::json;
using Outputs = std::map<std::string, std::vector<double>>;

struct Frame {
    std::vector<int64_t> shape;  // height, width, 3
    std::vector<uint8_t> pixels;  // Rows of R, G, B. A camera's frame can go straight in here.
};

class Model {
public:
    explicit Model(const char* path) {
        env_.DisableTelemetryEvents();
        Ort::SessionOptions options;
        session_ = Ort::Session(env_, path, options);
    }

    json fact(const char* name) const {
        auto value = session_.GetModelMetadata().LookupCustomMetadataMapAllocated(name, allocator_);
        if (!value) throw std::runtime_error("not a file from this release's `edge-uq export --standalone`");
        return json::parse(value.get());
    }

    // Height, width and 3. The first two are negative unless the file is for one size of frame.
    std::vector<int64_t> shape() const { return session_.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape(); }

    Outputs run(Frame& frame) {
        auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
        auto image = Ort::Value::CreateTensor(memory, frame.pixels.data(), frame.pixels.size(), frame.shape.data(), 3);
        const char* input = "image";
        const auto names = session_.GetOutputNames();
        std::vector<const char*> wanted;
        for (const auto& name : names) wanted.push_back(name.c_str());
        const auto found = session_.Run(Ort::RunOptions(), &input, &image, 1, wanted.data(), wanted.size());
        Outputs outputs;
        for (size_t place = 0; place < names.size(); ++place) {
            const auto type = found[place].GetTensorTypeAndShapeInfo().GetElementType();
            const bool is_float = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
            outputs[names[place]] = is_float ? values<float>(found[place]) : values<int32_t>(found[place]);
        }
        return outputs;
    }

private:
    template <typename T>
    static std::vector<double> values(const Ort::Value& tensor) {
        const T* first = tensor.GetTensorData<T>();
        return {first, first + tensor.GetTensorTypeAndShapeInfo().GetElementCount()};
    }

    Ort::Env env_{ORT_LOGGING_LEVEL_ERROR, "host"};
    Ort::AllocatorWithDefaultOptions allocator_;
    Ort::Session session_{nullptr};
};

Frame stretched(const Frame& stored, const std::vector<int64_t>& shape) {
    Frame frame{shape, {}};
    for (int64_t y = 0; y < shape[0]; ++y)
        for (int64_t x = 0; x < shape[1]; ++x) {
            const int64_t row = y * stored.shape[0] / shape[0], column = x * stored.shape[1] / shape[1];
            const auto pixel = stored.pixels.begin() + 3 * (row * stored.shape[1] + column);
            frame.pixels.insert(frame.pixels.end(), pixel, pixel + 3);
        }
    return frame;
}

void self_test(Model& model) {
    for (const auto& golden : model.fact("self_test")) {
        Frame frame{golden.at("shape"), {}};
        const std::string hex = golden.at("image");
        for (size_t at = 0; at < hex.size(); at += 2) frame.pixels.push_back(std::stoi(hex.substr(at, 2), nullptr, 16));
        if (model.shape()[0] > 0) frame = stretched(frame, model.shape());
        for (const auto& [name, found] : model.run(frame)) {
            const std::vector<double> low = golden.at("outputs").at(name).at("low");
            const std::vector<double> high = golden.at("outputs").at(name).at("high");
            // Written so that a NaN fails.
            if (!std::equal(low.begin(), low.end(), found.begin(), found.end(), std::less_equal()) ||
                !std::equal(found.begin(), found.end(), high.begin(), high.end(), std::less_equal()))
                throw std::runtime_error("the self-test fails on this machine: `" + name + "` is out of bounds");
        }
    }
    std::cerr << "self-test passed\n";
}

// Returns the picture upright, opaque and in sRGB. The model does all the rest.
Frame read_frame(const std::string& path) {
    using vips::VImage;
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error("cannot be read");
    const std::string bytes{std::istreambuf_iterator<char>(file), {}};
    // By default, libvips would fill the missing part of a damaged file.
    auto image = VImage::new_from_buffer(bytes, "", VImage::option()->set("fail_on", VIPS_FAIL_ON_WARNING));
    image = image.autorot();
    if (image.get_typeof(VIPS_META_ICC_NAME)) image = image.icc_transform("srgb", VImage::option()->set("depth", 8));
    image = image.colourspace(VIPS_INTERPRETATION_sRGB);
    if (image.has_alpha()) image = image.flatten(VImage::option()->set("background", 255.0));
    size_t size;
    auto* pixels = static_cast<uint8_t*>(image.write_to_memory(&size));
    Frame frame{{image.height(), image.width(), image.bands()}, {pixels, pixels + size}};
    g_free(pixels);
    return frame;
}

void judge(Model& model, Frame frame) {
    Outputs outputs = model.run(frame);
    if (!std::isfinite(outputs["confidence"][0])) throw std::runtime_error("the network gave NaN");
    if (outputs["jpeg_limit"][0] < 1e8) throw std::runtime_error("its bundle cannot see compression; calibrate it again");
    const std::string verdict = model.fact("verdicts").at(size_t(outputs["verdict"][0]));
    const std::string label = model.fact("classes").at(size_t(outputs["label"][0]));
    const std::vector<std::string> reasons = model.fact("reasons");
    std::cout << verdict << ' ' << label << ' ' << outputs["confidence"][0];
    for (size_t place = 0; place < reasons.size(); ++place)
        if (outputs["reasons"][place]) std::cout << ' ' << reasons[place];
    std::cout << '\n';
}

int main(int count, char** arguments) {
    if (count < 2) {
        std::cerr << "usage: host MODEL.onnx [IMAGE]...\n";
        return 2;
    }
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);
    if (VIPS_INIT(arguments[0])) vips_error_exit(nullptr);
    vips_block_untrusted_set(TRUE);
    int number = 1;
    try {
        Model model(arguments[number]);
        self_test(model);
        while (++number < count) judge(model, read_frame(arguments[number]));
    } catch (const std::exception& error) {
        std::cerr << "error: " << arguments[number] << ": " << error.what() << '\n';
        return 1;
    }
}
