// Runs a standalone edge-uq file with ONNX Runtime alone.
//
//   host MODEL.onnx [SQUARE.rgb]...
//
// It first reproduces the golden outputs in the file's metadata, and goes no further if it cannot. Each SQUARE.rgb
// holds an input image as raw bytes: height x width x 3, in the order R, G, B.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Answer {
    int verdict, label;
    float confidence;
    std::vector<float> probabilities, ood_scores;
    std::vector<int32_t> reasons;
};

class Model {
public:
    explicit Model(const char* path) {
        env_.DisableTelemetryEvents();
        session_ = Ort::Session(env_, path, Ort::SessionOptions());
    }

    std::string fact(const char* name) const {
        auto value = session_.GetModelMetadata().LookupCustomMetadataMapAllocated(name, Ort::AllocatorWithDefaultOptions());
        if (!value) throw std::runtime_error("not a file from `edge-uq export --standalone`");
        return value.get();
    }

    // Reads a flat JSON list. A real host would use its JSON library.
    template <typename T>
    std::vector<T> list(const char* name) const {
        std::istringstream text(fact(name));
        std::vector<T> items;
        for (char mark; text >> mark && mark != ']';) {
            items.emplace_back();
            if constexpr (std::is_same_v<T, std::string>) text >> std::quoted(items.back());
            else text >> items.back();
        }
        return items;
    }

    Answer run(std::vector<uint8_t> square) {
        const auto shape = session_.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
        if (square.size() != size_t(shape[0] * shape[1] * 3)) throw std::runtime_error(fact("input"));
        auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
        auto input = Ort::Value::CreateTensor<uint8_t>(memory, square.data(), square.size(), shape.data(), 3);
        const char* inputs[] = {"square"};
        const char* outputs[] = {"verdict", "label", "confidence", "probabilities", "ood_scores", "reasons"};
        auto found = session_.Run(Ort::RunOptions(), inputs, &input, 1, outputs, std::size(outputs));
        return {values<int32_t>(found[0])[0], values<int32_t>(found[1])[0], values<float>(found[2])[0],
                values<float>(found[3]), values<float>(found[4]), values<int32_t>(found[5])};
    }

private:
    template <typename T>
    static std::vector<T> values(const Ort::Value& tensor) {
        const T* first = tensor.GetTensorData<T>();
        return {first, first + tensor.GetTensorTypeAndShapeInfo().GetElementCount()};
    }

    Ort::Env env_{ORT_LOGGING_LEVEL_ERROR, "host"};
    Ort::Session session_{nullptr};
};

// Written so that a NaN fails.
bool near(const std::vector<float>& found, const std::vector<float>& golden, float tolerance) {
    return std::equal(found.begin(), found.end(), golden.begin(), golden.end(), [=](float a, float b) {
        return std::abs(a - b) <= tolerance * std::max(1.0f, std::abs(b));
    });
}

void self_test(Model& model) {
    const std::string hex = model.fact("golden_square");
    std::vector<uint8_t> square;
    for (size_t at = 0; at < hex.size(); at += 2) square.push_back(std::stoi(hex.substr(at, 2), nullptr, 16));
    const Answer found = model.run(square);
    const float tolerance = std::stof(model.fact("golden_tolerance"));
    if (!near(found.probabilities, model.list<float>("golden_probabilities"), tolerance) ||
        !near(found.ood_scores, model.list<float>("golden_ood_scores"), tolerance) ||
        found.verdict != std::stoi(model.fact("golden_verdict")))
        throw std::runtime_error("this machine does not reproduce the golden outputs");
    std::cerr << "golden outputs reproduced\n";
}

int main(int count, char** arguments) try {
    if (count < 2) throw std::runtime_error("usage: host MODEL.onnx [SQUARE.rgb]...");
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);
    Model model(arguments[1]);
    self_test(model);
    const auto classes = model.list<std::string>("classes");
    const auto verdicts = model.list<std::string>("verdicts");
    const auto reasons = model.list<std::string>("reasons");
    for (int number = 2; number < count; ++number) {
        std::ifstream file(arguments[number], std::ios::binary);
        if (!file) throw std::runtime_error(std::string(arguments[number]) + ": cannot be read");
        const Answer answer = model.run({std::istreambuf_iterator<char>(file), {}});
        std::cout << verdicts[answer.verdict] << ' ' << classes[answer.label] << ' ' << answer.confidence;
        for (size_t reason = 0; reason < reasons.size(); ++reason)
            if (answer.reasons[reason]) std::cout << ' ' << reasons[reason];
        std::cout << '\n';
    }
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
