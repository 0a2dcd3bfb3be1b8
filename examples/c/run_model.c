/* Runs a model on raw files, as NumPy's tofile writes them, and saves output N as output_N.bin.
 *
 *   run_model model.iron auto ids 2x16 ids.bin mask 2x16 mask.bin
 */
#include <castiron/castiron.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_RANK = 16 };

static void stop(const char* problem, const char* subject) {
  fprintf(stderr, "%s%s\n", problem, subject);
  exit(1);
}

static void check(castiron_status status) {
  if (status != CASTIRON_OK) stop(castiron_last_error(), "");
}

static castiron_dtype dtype_of_input(const castiron_engine* engine, const char* name) {
  castiron_port port = {sizeof port};
  for (size_t position = 0; position < castiron_engine_input_count(engine); ++position) {
    check(castiron_engine_input(engine, position, &port));
    if (strcmp(port.name, name) == 0) return port.dtype;
  }
  stop("the model has no input ", name);
  return CASTIRON_UNKNOWN;
}

/* Gives the data, which must last until the run. A scalar's shape is "". */
static void* set_input(const castiron_engine* engine, castiron_context* context, const char* name,
                       char* sizes, const char* path) {
  int64_t shape[LARGEST_RANK];
  castiron_tensor tensor = {sizeof tensor, .dtype = dtype_of_input(engine, name), .shape = shape};
  for (char* size = strtok(sizes, "x,"); size != NULL && tensor.rank < LARGEST_RANK;
       size = strtok(NULL, "x,"))
    shape[tensor.rank++] = strtoll(size, NULL, 10);

  FILE* file = fopen(path, "rb");
  if (file == NULL || fseek(file, 0, SEEK_END) != 0) stop("cannot open ", path);
  tensor.byte_size = (size_t)ftell(file);
  tensor.data = malloc(tensor.byte_size + 1);
  rewind(file);
  if (tensor.data == NULL || fread(tensor.data, 1, tensor.byte_size, file) != tensor.byte_size)
    stop("cannot read ", path);
  fclose(file);

  check(castiron_context_set_input(context, name, &tensor));
  return tensor.data;
}

static void save_output(const castiron_engine* engine, const castiron_context* context, size_t position) {
  castiron_port port = {sizeof port};
  castiron_tensor tensor = {sizeof tensor};
  check(castiron_engine_output(engine, position, &port));
  check(castiron_context_output(context, port.name, &tensor));

  char path[64];
  snprintf(path, sizeof path, "output_%zu.bin", position);
  FILE* file = fopen(path, "wb");
  if (file == NULL || fwrite(tensor.data, 1, tensor.byte_size, file) != tensor.byte_size || fclose(file) != 0)
    stop("cannot write ", path);

  printf("%s: %s[", path, castiron_dtype_name(tensor.dtype));
  for (size_t axis = 0; axis < tensor.rank; ++axis)
    printf(axis > 0 ? ", %lld" : "%lld", (long long)tensor.shape[axis]);
  printf("] from %s\n", castiron_engine_device(engine));
}

int main(int count, char** arguments) {
  if (count < 3 || count % 3 != 0) stop("usage: run_model MODEL DEVICE [NAME SHAPE FILE]...", "");

  castiron_options options = {sizeof options, .device = arguments[2]};
  castiron_engine* engine = NULL;
  castiron_context* context = NULL;
  check(castiron_engine_load(arguments[1], &options, &engine));
  check(castiron_context_create(engine, &context));

  void** data = calloc(count, sizeof *data);
  if (data == NULL) stop("out of memory", "");
  for (int i = 3; i < count; i += 3)
    data[i] = set_input(engine, context, arguments[i], arguments[i + 1], arguments[i + 2]);
  check(castiron_context_run(context, NULL));
  for (size_t position = 0; position < castiron_engine_output_count(engine); ++position)
    save_output(engine, context, position);

  for (int i = 0; i < count; ++i) free(data[i]);
  free(data);
  castiron_context_release(context);
  castiron_engine_release(engine);
  return 0;
}
