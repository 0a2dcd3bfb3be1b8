// The part of Triton's backend interface that this backend uses, as of version 1.19. The server defines these
// functions, so they are left undefined when the library is linked.
#pragma once

#include <cstddef>
#include <cstdint>

namespace castiron::triton {

constexpr uint32_t api_major = 1;

constexpr int TRITONSERVER_ERROR_INTERNAL = 1;
constexpr int TRITONSERVER_ERROR_INVALID_ARG = 3;
constexpr int TRITONSERVER_ERROR_UNSUPPORTED = 5;
constexpr int TRITONSERVER_ERROR_CANCELLED = 7;
constexpr int TRITONSERVER_LOG_ERROR = 2;
constexpr int TRITONSERVER_MEMORY_CPU = 0;
constexpr int TRITONSERVER_MEMORY_CPU_PINNED = 1;
constexpr int TRITONSERVER_MEMORY_GPU = 2;
constexpr int TRITONSERVER_INSTANCEGROUPKIND_CPU = 1;
constexpr int TRITONSERVER_INSTANCEGROUPKIND_GPU = 2;
constexpr uint32_t TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1;
constexpr uint32_t TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2;
constexpr uint32_t TRITONSERVER_REQUEST_RELEASE_ALL = 1;
constexpr uint32_t TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1;

struct Status;
struct Message;
struct BackendHandle;
struct MemoryManagerHandle;
struct ModelHandle;
struct InstanceHandle;
struct RequestHandle;
struct ResponseHandle;
struct ResponseFactoryHandle;
struct InputHandle;
struct OutputHandle;

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
Status* TRITONSERVER_ErrorNew(int code, const char* message);
const char* TRITONSERVER_ErrorMessage(Status*);
int TRITONSERVER_ErrorCode(Status*);
void TRITONSERVER_ErrorDelete(Status*);
Status* TRITONSERVER_LogMessage(int level, const char* file, int line, const char* message);
int TRITONSERVER_StringToDataType(const char* name);

Status* TRITONSERVER_MessageNewFromSerializedJson(Message**, const char* text, size_t size);
Status* TRITONSERVER_MessageSerializeToJson(Message*, const char** text, size_t* size);
Status* TRITONSERVER_MessageDelete(Message*);

Status* TRITONBACKEND_ApiVersion(uint32_t* major, uint32_t* minor);

Status* TRITONBACKEND_BackendMemoryManager(BackendHandle*, MemoryManagerHandle**);
Status* TRITONBACKEND_MemoryManagerAllocate(MemoryManagerHandle*, void** data, int memory, int64_t device,
                                            uint64_t byte_size);
Status* TRITONBACKEND_MemoryManagerFree(MemoryManagerHandle*, void* data, int memory, int64_t device);

Status* TRITONBACKEND_ModelBackend(ModelHandle*, BackendHandle**);
Status* TRITONBACKEND_ModelRepository(ModelHandle*, int* kind, const char** folder);
Status* TRITONBACKEND_ModelVersion(ModelHandle*, uint64_t*);
Status* TRITONBACKEND_ModelConfig(ModelHandle*, uint32_t format, Message**);
Status* TRITONBACKEND_ModelSetConfig(ModelHandle*, uint32_t format, Message*);
Status* TRITONBACKEND_ModelState(ModelHandle*, void**);
Status* TRITONBACKEND_ModelSetState(ModelHandle*, void*);

Status* TRITONBACKEND_ModelInstanceModel(InstanceHandle*, ModelHandle**);
Status* TRITONBACKEND_ModelInstanceKind(InstanceHandle*, int*);
Status* TRITONBACKEND_ModelInstanceDeviceId(InstanceHandle*, int32_t*);
Status* TRITONBACKEND_ModelInstanceState(InstanceHandle*, void**);
Status* TRITONBACKEND_ModelInstanceSetState(InstanceHandle*, void*);
Status* TRITONBACKEND_ModelInstanceReportStatistics(InstanceHandle*, RequestHandle*, bool has_succeeded,
                                                    uint64_t start, uint64_t compute_start,
                                                    uint64_t compute_end, uint64_t end);
Status* TRITONBACKEND_ModelInstanceReportBatchStatistics(InstanceHandle*, uint64_t rows, uint64_t start,
                                                         uint64_t compute_start, uint64_t compute_end,
                                                         uint64_t end);

Status* TRITONBACKEND_RequestFlags(RequestHandle*, uint32_t*);
Status* TRITONBACKEND_RequestCorrelationId(RequestHandle*, uint64_t*);
Status* TRITONBACKEND_RequestCorrelationIdString(RequestHandle*, const char**);
Status* TRITONBACKEND_RequestInputCount(RequestHandle*, uint32_t*);
Status* TRITONBACKEND_RequestInputByIndex(RequestHandle*, uint32_t index, InputHandle**);
Status* TRITONBACKEND_RequestOutputCount(RequestHandle*, uint32_t*);
Status* TRITONBACKEND_RequestOutputName(RequestHandle*, uint32_t index, const char**);
Status* TRITONBACKEND_RequestIsCancelled(RequestHandle*, bool*);
Status* TRITONBACKEND_RequestRelease(RequestHandle*, uint32_t flags);

Status* TRITONBACKEND_InputProperties(InputHandle*, const char** name, int* dtype, const int64_t** shape,
                                      uint32_t* rank, uint64_t* byte_size, uint32_t* buffer_count);
Status* TRITONBACKEND_InputBuffer(InputHandle*, uint32_t index, const void** data, uint64_t* byte_size,
                                  int* memory, int64_t* device);

Status* TRITONBACKEND_ResponseNew(ResponseHandle**, RequestHandle*);
Status* TRITONBACKEND_ResponseOutput(ResponseHandle*, OutputHandle**, const char* name, int dtype,
                                     const int64_t* shape, uint32_t rank);
Status* TRITONBACKEND_OutputBuffer(OutputHandle*, void** data, uint64_t byte_size, int* memory,
                                   int64_t* device);
Status* TRITONBACKEND_ResponseSend(ResponseHandle*, uint32_t flags, Status*);
Status* TRITONBACKEND_ResponseFactoryNew(ResponseFactoryHandle**, RequestHandle*);
Status* TRITONBACKEND_ResponseFactorySendFlags(ResponseFactoryHandle*, uint32_t flags);
Status* TRITONBACKEND_ResponseFactoryDelete(ResponseFactoryHandle*);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace castiron::triton
