// The C++ side of onnxruntime_provider.py: stock ONNX Runtime, with Castiron as its execution provider.
//
//   onnxruntime_client LIBRARY MODEL FOLDER DEVICE PRECISION THREADS
//
// Input number i lies in FOLDER as i.data and i.shape. For each number of seconds that it reads, it runs the
// model for that long, writes its float32 output to FOLDER/output, and prints the median time in ms.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <unordered_map>
#include <vector>

namespace {

Ort::Value read_input(const std::string& stem, ONNXTensorElementDataType type) {
  std::ifstream sizes(stem + ".shape");
  const std::vector<int64_t> shape(std::istream_iterator<int64_t>(sizes), {});
  auto input = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), type);
  std::ifstream(stem + ".data", std::ios::binary)
      .read(static_cast<char*>(input.GetTensorMutableRawData()),
            static_cast<int64_t>(input.GetTensorSizeInBytes()));
  return input;
}

Ort::SessionOptions with_castiron(Ort::Env& env, const char* library,
                                  const std::unordered_map<std::string, std::string>& settings) {
  env.RegisterExecutionProviderLibrary("castiron", library);
  std::vector<Ort::ConstEpDevice> devices;
  for (const Ort::ConstEpDevice& device : env.GetEpDevices()) {
    if (device.EpName() == std::string("CastironExecutionProvider")) devices.push_back(device);
  }
  Ort::SessionOptions options;
  options.AppendExecutionProvider_V2(env, devices, settings);
  options.AddConfigEntry("session.intra_op.allow_spinning", "0");
  options.AddConfigEntry("session.disable_cpu_ep_fallback", "1");
  return options;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 7) throw std::invalid_argument("usage: LIBRARY MODEL FOLDER DEVICE PRECISION THREADS");
  Ort::Env env;
  Ort::Session session(
      env, arguments[2],
      with_castiron(env, arguments[1],
                    {{"device", arguments[4]}, {"precision", arguments[5]}, {"threads", arguments[6]}}));
  const std::string folder = std::string(arguments[3]) + "/";
  const std::vector<std::string> input_names = session.GetInputNames();
  const std::string output_name = session.GetOutputNames().at(0);
  const char* const wanted = output_name.c_str();
  std::vector<const char*> names;
  std::vector<Ort::Value> inputs;
  for (size_t i = 0; i < input_names.size(); ++i) {
    names.push_back(input_names[i].c_str());
    inputs.push_back(read_input(folder + std::to_string(i),
                                session.GetInputTypeInfo(i).GetTensorTypeAndShapeInfo().GetElementType()));
  }
  for (double seconds = 0; std::cin >> seconds;) {
    std::vector<double> times;
    std::vector<Ort::Value> outputs;
    double spent = 0;
    while (times.empty() || spent < seconds) {
      const auto start = std::chrono::steady_clock::now();
      outputs = session.Run({}, names.data(), inputs.data(), inputs.size(), &wanted, 1);
      times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
      spent += times.back();
    }
    std::ofstream(folder + "output", std::ios::binary)
        .write(outputs[0].GetTensorData<char>(), static_cast<int64_t>(outputs[0].GetTensorSizeInBytes()));
    std::ranges::sort(times);
    std::cout << 1e3 * times[(times.size() - 1) / 2] << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
