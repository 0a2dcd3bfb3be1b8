// NVIDIA's libraries, opened when first needed. Each accessor raises DeviceError if its library is missing.
#pragma once

#include <string>
#include <vector>

#include "backend/cuda/driver/abi.hpp"

namespace castiron::cuda {

class Library {
 public:
  const std::string& path() const { return path_; }
  void* symbol(const char* name) const;
  [[noreturn]] void fail_in(const char* function, int status) const;

 protected:
  // `remedy` says how to get it. `describe` turns one of its status codes into words.
  Library(const char* name, const std::vector<std::string>& files, std::string remedy,
          std::string (*describe)(const Library&, int));

 private:
  void* handle_ = nullptr;
  std::string path_;
  std::string (*describe_)(const Library&, int);
  std::string remedy_;
};

// A C function that returns 0 for success.
template <class... Args>
class Entry {
 public:
  Entry(const Library* library, const char* name)
      : library_(*library),
        name_(name),
        function_(reinterpret_cast<int (*)(Args...)>(library->symbol(name))) {}

  int status(Args... arguments) const { return function_(arguments...); }
  void operator()(Args... arguments) const {
    if (const int code = status(arguments...); code != 0) library_.fail_in(name_, code);
  }

 private:
  const Library& library_;
  const char* name_;
  int (*function_)(Args...);
};

struct Driver : Library {
  Driver();

  int version = 0;
  Entry<unsigned> initialise{this, "cuInit"};
  Entry<int*> get_version{this, "cuDriverGetVersion"};
  Entry<int*> device_count{this, "cuDeviceGetCount"};
  Entry<char*, int, int> device_name{this, "cuDeviceGetName"};
  Entry<size_t*, int> device_memory{this, "cuDeviceTotalMem_v2"};
  Entry<int*, int, int> device_attribute{this, "cuDeviceGetAttribute"};
  Entry<Handle*, int> retain_context{this, "cuDevicePrimaryCtxRetain"};
  Entry<Handle> push_context{this, "cuCtxPushCurrent_v2"};
  Entry<Handle*> pop_context{this, "cuCtxPopCurrent_v2"};
  Entry<Handle*> current_context{this, "cuCtxGetCurrent"};
  Entry<int*> current_device{this, "cuCtxGetDevice"};
  Entry<> synchronize_context{this, "cuCtxSynchronize"};
  Entry<Address*, size_t> allocate{this, "cuMemAlloc_v2"};
  Entry<Address> free{this, "cuMemFree_v2"};
  Entry<Handle*, const PoolProperties*> create_pool{this, "cuMemPoolCreate"};
  Entry<Handle, size_t> trim_pool{this, "cuMemPoolTrimTo"};
  Entry<Handle, int, const void*> set_pool_attribute{this, "cuMemPoolSetAttribute"};
  Entry<Address*, size_t, Handle, Handle> allocate_from_pool{this, "cuMemAllocFromPoolAsync"};
  Entry<Address, Handle> free_to_pool{this, "cuMemFreeAsync"};
  Entry<void**, size_t, unsigned> allocate_host{this, "cuMemHostAlloc"};
  Entry<unsigned, const int*, void**, Address> pointer_attributes{this, "cuPointerGetAttributes"};
  Entry<Handle, int*> capture_status{this, "cuStreamIsCapturing"};
  Entry<Handle, int*, uint64_t*, Handle*, const Handle**, size_t*> capture_info{this,
                                                                                "cuStreamGetCaptureInfo_v2"};
  Entry<int*> exchange_capture_mode{this, "cuThreadExchangeStreamCaptureMode"};
  Entry<Handle*, void*, void (*)(void*), unsigned, unsigned> create_user_object{this, "cuUserObjectCreate"};
  Entry<Handle, unsigned> release_user_object{this, "cuUserObjectRelease"};
  Entry<Handle, Handle, unsigned, unsigned> retain_user_object{this, "cuGraphRetainUserObject"};
  Entry<Handle, unsigned long long*> stream_id{this, "cuStreamGetId"};
  Entry<void*> free_host{this, "cuMemFreeHost"};
  Entry<Address, Address, size_t, Handle> copy{this, "cuMemcpyAsync"};
  Entry<Address, unsigned char, size_t, Handle> fill_bytes{this, "cuMemsetD8Async"};
  Entry<Handle*, unsigned> create_stream{this, "cuStreamCreate"};
  Entry<Handle> destroy_stream{this, "cuStreamDestroy_v2"};
  Entry<Handle> synchronize_stream{this, "cuStreamSynchronize"};
  Entry<Handle, Handle, unsigned> wait_for_event{this, "cuStreamWaitEvent"};
  Entry<Handle*, unsigned> create_event{this, "cuEventCreate"};
  Entry<Handle> destroy_event{this, "cuEventDestroy_v2"};
  Entry<Handle, Handle> record_event{this, "cuEventRecord"};
  Entry<Handle> synchronize_event{this, "cuEventSynchronize"};
  Entry<Handle> query_event{this, "cuEventQuery"};
  Entry<float*, Handle, Handle> elapsed_milliseconds{this, "cuEventElapsedTime"};
  Entry<Handle*, const void*> load_module{this, "cuModuleLoadData"};
  Entry<Handle> unload_module{this, "cuModuleUnload"};
  Entry<Handle*, Handle, const char*> get_function{this, "cuModuleGetFunction"};
  Entry<int*, int, Handle> get_function_attribute{this, "cuFuncGetAttribute"};
  Entry<Handle, int, int> set_function_attribute{this, "cuFuncSetAttribute"};
  Entry<const LaunchConfig*, Handle, void**, void**> launch{this, "cuLaunchKernelEx"};
  Entry<Handle, int> begin_capture{this, "cuStreamBeginCapture_v2"};
  Entry<Handle, Handle*> end_capture{this, "cuStreamEndCapture"};
  Entry<Handle*, Handle, unsigned long long> instantiate_graph{this, "cuGraphInstantiateWithFlags"};
  Entry<Handle> destroy_graph{this, "cuGraphDestroy"};
  Entry<Handle> destroy_graph_instance{this, "cuGraphExecDestroy"};
  Entry<Handle, Handle> launch_graph{this, "cuGraphLaunch"};
  Entry<TensorMap*, int, unsigned, Address, const uint64_t*, const uint64_t*, const unsigned*,
        const unsigned*, int, int, int, int>
      encode_tiled{this, "cuTensorMapEncodeTiled"};
  Entry<TensorMap*, int, unsigned, Address, const uint64_t*, const uint64_t*, const int*, const int*,
        unsigned, unsigned, const unsigned*, int, int, int, int>
      encode_im2col{this, "cuTensorMapEncodeIm2col"};
};

struct Nvrtc : Library {
  explicit Nvrtc(const std::vector<std::string>& files);
  std::string version() const;
  // As the driver gives its own: 12080 for 12.8.
  int version_number() const;
  // The compute capabilities that it knows, as in 90, ascending.
  std::vector<int> architectures() const;

  Entry<Handle*, const char*, const char*, int, const char* const*, const char* const*> create{
      this, "nvrtcCreateProgram"};
  Entry<Handle*> destroy{this, "nvrtcDestroyProgram"};
  Entry<Handle, int, const char* const*> compile{this, "nvrtcCompileProgram"};
  Entry<Handle, size_t*> log_size{this, "nvrtcGetProgramLogSize"};
  Entry<Handle, char*> log{this, "nvrtcGetProgramLog"};
  Entry<Handle, size_t*> binary_size{this, "nvrtcGetCUBINSize"};
  Entry<Handle, char*> binary{this, "nvrtcGetCUBIN"};
  Entry<Handle, size_t*> ptx_size{this, "nvrtcGetPTXSize"};
  Entry<Handle, char*> ptx{this, "nvrtcGetPTX"};
  Entry<int*> architecture_count{this, "nvrtcGetNumSupportedArchs"};
  Entry<int*> list_architectures{this, "nvrtcGetSupportedArchs"};
};

struct BlasLt : Library {
  BlasLt();
  std::string version() const;

  Entry<Handle*> create{this, "cublasLtCreate"};
  Entry<Handle> destroy{this, "cublasLtDestroy"};
  Entry<Handle*, int, int> create_operation{this, "cublasLtMatmulDescCreate"};
  Entry<Handle> destroy_operation{this, "cublasLtMatmulDescDestroy"};
  Entry<Handle, int, const void*, size_t> set_operation{this, "cublasLtMatmulDescSetAttribute"};
  Entry<Handle*, int, uint64_t, uint64_t, int64_t> create_layout{this, "cublasLtMatrixLayoutCreate"};
  Entry<Handle> destroy_layout{this, "cublasLtMatrixLayoutDestroy"};
  Entry<Handle, int, const void*, size_t> set_layout{this, "cublasLtMatrixLayoutSetAttribute"};
  Entry<Handle*> create_preference{this, "cublasLtMatmulPreferenceCreate"};
  Entry<Handle> destroy_preference{this, "cublasLtMatmulPreferenceDestroy"};
  Entry<Handle, int, const void*, size_t> set_preference{this, "cublasLtMatmulPreferenceSetAttribute"};
  Entry<Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, MatmulChoice*, int*> choose{
      this, "cublasLtMatmulAlgoGetHeuristic"};
  Entry<Handle, Handle, const void*, Address, Handle, Address, Handle, const void*, Address, Handle, Address,
        Handle, const void*, Address, size_t, Handle>
      matmul{this, "cublasLtMatmul"};
};

struct Dnn : Library {
  Dnn();
  std::string version() const;

  Entry<Handle*> create{this, "cudnnCreate"};
  Entry<Handle> destroy{this, "cudnnDestroy"};
  Entry<Handle, Handle> set_stream{this, "cudnnSetStream"};
  Entry<int, Handle*> create_descriptor{this, "cudnnBackendCreateDescriptor"};
  Entry<Handle> destroy_descriptor{this, "cudnnBackendDestroyDescriptor"};
  Entry<Handle, int, int, int64_t, const void*> set{this, "cudnnBackendSetAttribute"};
  Entry<Handle, int, int, int64_t, int64_t*, void*> get{this, "cudnnBackendGetAttribute"};
  Entry<Handle> finalise{this, "cudnnBackendFinalize"};
  Entry<Handle, Handle, Handle> execute{this, "cudnnBackendExecute"};
};

const Driver& driver();
const Nvrtc& nvrtc();
// Every copy that can be found and whose code the driver runs, for when that one does not serve.
const std::vector<const Nvrtc*>& all_nvrtcs();
// How to get the NVRTC that fits the driver.
std::string nvrtc_remedy();
const BlasLt& blas();
const Dnn& dnn();

}  // namespace castiron::cuda
