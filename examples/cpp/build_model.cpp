// Builds a classifier that takes any batch, saves it as classifier.iron, then loads that and runs it.
#include <castiron/castiron.hpp>
#include <iostream>
#include <vector>

namespace {

void build(const char* path) {
  const std::vector<float> weights = {1, 0, -1, 0, 1, -1};
  const std::vector<float> bias = {0, 0, 0.5F};

  castiron::Builder builder;
  const castiron::Value points = builder.input("points", CASTIRON_FLOAT32, {"batch", 2});
  const castiron::Value scores =
      matmul(points, builder.constant({weights, {2, 3}})) + builder.constant({bias, {3}});
  builder.output("classes", argmax(scores, -1));
  builder.output("confidence", max(softmax(scores * 2), {-1}));
  builder.compile({"cpu"}).save(path);
}

void run(const char* path) {
  const castiron::Engine engine(path);
  castiron::Context context(engine);

  const std::vector<float> points = {2, 0, 0, 1, -1, -1};
  context.set_input("points", {points, {3, 2}});
  context.run();

  const std::vector<int64_t> classes = context.output("classes").to_vector<int64_t>();
  const std::vector<float> confidence = context.output("confidence").to_vector<float>();
  std::cout.precision(3);
  for (size_t i = 0; i < classes.size(); ++i)
    std::cout << "class " << classes[i] << ", " << confidence[i] << '\n';
}

}  // namespace

int main() {
  try {
    build("classifier.iron");
    run("classifier.iron");
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
