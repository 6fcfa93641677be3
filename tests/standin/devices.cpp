// Settings, devices, primary contexts and error names.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "streams.h"

namespace standin {
namespace {

constexpr Handle kFirstContext = 0x5000'0000'0000;
constexpr int kMaxDevices = 64;

int retained[kMaxDevices];

// Plain data, so that it stays usable in thread-exit destructors.
struct ContextStack {
  static constexpr int kCapacity = 256;
  int devices[kCapacity];
  int depth;
};
thread_local ContextStack stack;

std::string text_setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

u64 number_setting(const char* name, u64 fallback) {
  const std::string value = text_setting(name);
  return value.empty() ? fallback : std::strtoull(value.c_str(), nullptr, 10);
}

struct Uuid {
  unsigned char bytes[16];
};

// Holds a zero byte and high bytes, which break code that treats it as text or as signed.
Uuid uuid_of(int physical) {
  Uuid uuid = {{0, 0x5a, 0xd1, 0x00, 0xfe, 0x80, 0x41, 0x23, 0x9a, 0xbc, 1, 2, 3, 4, 5, 0}};
  uuid.bytes[0] = uuid.bytes[15] = static_cast<unsigned char>(0xa0 + physical);
  return uuid;
}

std::string uuid_text(int physical) {
  const Uuid uuid = uuid_of(physical);
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    char digits[3];
    std::snprintf(digits, sizeof digits, "%02x", uuid.bytes[i]);
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += digits;
  }
  return text;
}

// As in CUDA, the list ends at the first entry that does not name exactly one new device.
std::vector<int> visible_devices(int count) {
  std::vector<int> visible;
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!list) {
    for (int i = 0; i < count; ++i) visible.push_back(i);
    return visible;
  }
  std::istringstream words(list);
  for (std::string word; std::getline(words, word, ',');) {
    std::vector<int> matches;
    for (int i = 0; i < count; ++i) {
      const bool by_uuid = word.size() > 4 && uuid_text(i).rfind(word, 0) == 0;
      if (by_uuid || word == std::to_string(i)) matches.push_back(i);
    }
    if (matches.size() != 1 || std::count(visible.begin(), visible.end(), matches[0])) break;
    visible.push_back(matches[0]);
  }
  return visible;
}

void init(unsigned flags) {
  require(flags == 0, "flags must be zero");
  if (process().forked) fail(kNotInitialized);
  if (settings().visible.empty()) fail(kNoDevice);
  if (!process().initialized) join_ledger();
  process().initialized = true;
}

void driver_version(int* version) {
  out(version) = static_cast<int>(number_setting("STANDIN_DRIVER_VERSION", 13000));
}

struct ErrorText {
  int code;
  const char* name;
  const char* text;
};
constexpr ErrorText kErrors[] = {
    {0, "CUDA_SUCCESS", "no error"},
    {1, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {2, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {3, "CUDA_ERROR_NOT_INITIALIZED", "the driver is not initialised"},
    {4, "CUDA_ERROR_DEINITIALIZED", "the driver is shutting down"},
    {46, "CUDA_ERROR_DEVICE_UNAVAILABLE", "the device is busy or unavailable"},
    {100, "CUDA_ERROR_NO_DEVICE", "no CUDA device"},
    {101, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {200, "CUDA_ERROR_INVALID_IMAGE", "invalid kernel image"},
    {201, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {205, "CUDA_ERROR_MAP_FAILED", "mapping failed"},
    {209, "CUDA_ERROR_NO_BINARY_FOR_GPU", "no kernel image for this device"},
    {217, "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED", "these devices have no peer access"},
    {218, "CUDA_ERROR_INVALID_PTX", "PTX compilation failed"},
    {222, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "unsupported PTX version"},
    {226, "CUDA_ERROR_CONTAINED", "a contained device exception"},
    {304, "CUDA_ERROR_OPERATING_SYSTEM", "an operating system call failed"},
    {400, "CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"},
    {401, "CUDA_ERROR_ILLEGAL_STATE", "not possible in the present state"},
    {500, "CUDA_ERROR_NOT_FOUND", "symbol not found"},
    {600, "CUDA_ERROR_NOT_READY", "not ready"},
    {700, "CUDA_ERROR_ILLEGAL_ADDRESS", "illegal memory access"},
    {701, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "too many resources for a launch"},
    {702, "CUDA_ERROR_LAUNCH_TIMEOUT", "a launch timed out"},
    {704, "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", "peer access is already enabled"},
    {705, "CUDA_ERROR_PEER_ACCESS_NOT_ENABLED", "peer access is not enabled"},
    {709, "CUDA_ERROR_CONTEXT_IS_DESTROYED", "the context is destroyed"},
    {710, "CUDA_ERROR_ASSERT", "device-side assertion"},
    {714, "CUDA_ERROR_HARDWARE_STACK_ERROR", "hardware stack error"},
    {715, "CUDA_ERROR_ILLEGAL_INSTRUCTION", "illegal instruction"},
    {716, "CUDA_ERROR_MISALIGNED_ADDRESS", "misaligned address"},
    {717, "CUDA_ERROR_INVALID_ADDRESS_SPACE", "wrong address space"},
    {718, "CUDA_ERROR_INVALID_PC", "invalid program counter"},
    {719, "CUDA_ERROR_LAUNCH_FAILED", "a launch failed"},
    {721, "CUDA_ERROR_TENSOR_MEMORY_LEAK", "a kernel did not free its tensor memory"},
    {800, "CUDA_ERROR_NOT_PERMITTED", "operation not permitted"},
    {801, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
    {810, "CUDA_ERROR_MPS_CLIENT_TERMINATED", "the MPS server ended this client"},
    {900, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "not permitted during capture"},
    {901, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", "an earlier error invalidated the capture"},
    {902, "CUDA_ERROR_STREAM_CAPTURE_MERGE", "would merge two captures"},
    {903, "CUDA_ERROR_STREAM_CAPTURE_UNMATCHED", "the capture began in another stream"},
    {904, "CUDA_ERROR_STREAM_CAPTURE_UNJOINED", "the capture has unjoined work"},
    {905, "CUDA_ERROR_STREAM_CAPTURE_ISOLATION", "would depend on uncaptured work"},
    {906, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", "the legacy stream would depend on a capture"},
    {907, "CUDA_ERROR_CAPTURED_EVENT", "the event was last recorded in a capture"},
    {908, "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", "the capture began in another thread"},
    {911, "CUDA_ERROR_EXTERNAL_DEVICE", "an external device failed"},
    {999, "CUDA_ERROR_UNKNOWN", "unknown error"},
};

template <const char* ErrorText::*Field>
void describe_error(int code, const char** text) {
  out(text) = nullptr;
  for (const ErrorText& error : kErrors) {
    if (error.code == code) *text = error.*Field;
  }
  if (!*text) fail(kInvalidValue);
}

void device_count(int* count) { out(count) = static_cast<int>(settings().visible.size()); }

void device_get(int* device, int ordinal) {
  check_device(ordinal);
  out(device) = ordinal;
}

void device_name(char* name, int capacity, int device) {
  check_device(device);
  require(name && capacity > 0, "no room for the name");
  std::snprintf(name, capacity, "Stand-in GPU");
}

void device_uuid(Uuid* uuid, int device) {
  check_device(device);
  out(uuid) = uuid_of(settings().visible[device]);
}

void device_memory(std::size_t* bytes, int device) {
  check_device(device);
  out(bytes) = settings().memory;
}

int attribute_value(int attribute) {
  switch (attribute) {
    case 1: return 1024;                    // MAX_THREADS_PER_BLOCK
    case 2:                                 // MAX_BLOCK_DIM_X
    case 3: return 1024;                    // MAX_BLOCK_DIM_Y
    case 4: return 64;                      // MAX_BLOCK_DIM_Z
    case 5: return 0x7fffffff;              // MAX_GRID_DIM_X
    case 6:                                 // MAX_GRID_DIM_Y
    case 7: return 65535;                   // MAX_GRID_DIM_Z
    case 8: return 48 << 10;                // MAX_SHARED_MEMORY_PER_BLOCK
    case 10: return 32;                     // WARP_SIZE
    case 12:                                // MAX_REGISTERS_PER_BLOCK
    case 82: return 65536;                  // MAX_REGISTERS_PER_MULTIPROCESSOR
    case 13:                                // CLOCK_RATE
    case 36: return 1'500'000;              // MEMORY_CLOCK_RATE
    case 16: return 48;                     // MULTIPROCESSOR_COUNT
    case 18: return settings().integrated;  // INTEGRATED
    case 19: return 1;                      // CAN_MAP_HOST_MEMORY
    case 37: return 5120;                   // GLOBAL_MEMORY_BUS_WIDTH
    case 38: return 1 << 20;                // L2_CACHE_SIZE
    case 39: return 2048;                   // MAX_THREADS_PER_MULTIPROCESSOR
    case 41: return 1;                      // UNIFIED_ADDRESSING
    case 75: return 9;                      // COMPUTE_CAPABILITY_MAJOR
    case 81:                                // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
    case 97: return 227 << 10;              // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    case 102:                               // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    case 103: return !disabled("vmm");      // HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
    case 106: return 32;                    // MAX_BLOCKS_PER_MULTIPROCESSOR
    case 110:                               // GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    case 116: return !settings().integrated;  // GPU_DIRECT_RDMA_SUPPORTED
    case 115: return 1;                     // MEMORY_POOLS_SUPPORTED
    case 125: return !disabled("ipc");      // IPC_EVENT_SUPPORTED
    default: return 0;                      // among them COMPUTE_MODE and the minor capability
  }
}

void device_attribute(int* value, int attribute, int device) {
  check_device(device);
  require(attribute > 0 && attribute < 200, "unknown attribute");
  out(value) = attribute_value(attribute);
}

void retain(Handle* context, int device) {
  check_device(device);
  out(context) = context_of(device);
  ++retained[device];
}

void release(int device) {
  check_device(device);
  require(retained[device], "the context is not retained", kInvalidContext);
  if (--retained[device]) return;
  reset_streams(device);
  reset_modules(device);
  reset_memory(device);
  reset_peers(device);
}

void primary_state(int device, unsigned* flags, int* active) {
  check_device(device);
  out(flags) = 0;
  out(active) = retained[device] > 0;
}

void push(Handle context) {
  const int device = device_of(context);
  require(stack.depth < ContextStack::kCapacity, "contexts are pushed and never popped");
  stack.devices[stack.depth++] = device;
}

void pop(Handle* context) {
  require(stack.depth, "no context to pop", kInvalidContext);
  --stack.depth;
  if (context) *context = context_of(stack.devices[stack.depth]);
}

void set_current(Handle context) {
  if (context) device_of(context);
  if (stack.depth) --stack.depth;
  if (context) push(context);
}

void get_current(Handle* context) {
  out(context) = stack.depth ? context_of(stack.devices[stack.depth - 1]) : 0;
}

// Asking is how a program finds out whether it has a context, so having none is no violation.
void given_context_device(int* device, Handle context) {
  if (!context && !stack.depth) fail(kInvalidContext);
  out(device) = context ? device_of(context) : current_device();
}

void context_device(int* device) { given_context_device(device, 0); }

void synchronize_given(Handle context) {
  const int device = context ? device_of(context) : current_device();
  check_no_capture(device);
  wait_for_device(device);
}

void synchronize() { synchronize_given(0); }

// Triton raises a limit unless it is high already.
void get_limit(std::size_t* value, int) { out(value) = 1 << 30; }

}  // namespace

const Settings& settings() {
  static const Settings& values = *new Settings{
      visible_devices(std::min<u64>(number_setting("STANDIN_DEVICES", 1), kMaxDevices)),
      number_setting("STANDIN_MEMORY", 16ull << 30),
      number_setting("STANDIN_SEED", 0),
      number_setting("STANDIN_INTEGRATED", 0) != 0,
      "," + text_setting("STANDIN_DISABLE") + ",",
      text_setting("STANDIN_FAULT_FILE"),
      text_setting("STANDIN_LEDGER"),
  };
  return values;
}

bool disabled(const char* feature) {
  return settings().disabled.find(std::string(",") + feature + ",") != std::string::npos;
}

void check_device(int device) {
  if (device < 0 || device >= static_cast<int>(settings().visible.size())) fail(kInvalidDevice);
}

int current_device() {
  require(stack.depth, "no current context", kInvalidContext);
  return device_of(context_of(stack.devices[stack.depth - 1]));
}

Handle context_of(int device) { return kFirstContext + 16 * static_cast<Handle>(device); }

int device_of(Handle context) {
  const Handle device = (context - kFirstContext) / 16;
  require(device < settings().visible.size() && context_of(device) == context, "not a context",
          kInvalidContext);
  require(retained[device], "the context was released", kContextDestroyed);
  return static_cast<int>(device);
}

void define_devices() {
  define<init>("cuInit", kNothing);
  define<driver_version>("cuDriverGetVersion", kNothing);
  define<describe_error<&ErrorText::name>>("cuGetErrorName", kNothing);
  define<describe_error<&ErrorText::text>>("cuGetErrorString", kNothing);
  define<device_count>("cuDeviceGetCount", kInit);
  define<device_get>("cuDeviceGet", kInit);
  define<device_name>("cuDeviceGetName", kInit);
  define<device_uuid>("cuDeviceGetUuid", kInit);
  define<device_memory>("cuDeviceTotalMem", kInit);
  define<device_attribute>("cuDeviceGetAttribute", kInit);
  define<retain>("cuDevicePrimaryCtxRetain", kInit);
  define<release>("cuDevicePrimaryCtxRelease", kInit);
  define<primary_state>("cuDevicePrimaryCtxGetState", kInit);
  define<push>("cuCtxPushCurrent", kInit);
  define<pop>("cuCtxPopCurrent", kInit);
  define<set_current>("cuCtxSetCurrent", kInit);
  define<get_current>("cuCtxGetCurrent", kInit);
  define<context_device>("cuCtxGetDevice", kInit);
  define<given_context_device>("cuCtxGetDevice", kInit, nullptr, 13000);
  define<get_limit>("cuCtxGetLimit", kContext);
  define<synchronize>("cuCtxSynchronize", kContext);
  define<synchronize_given>("cuCtxSynchronize", kHealthy, nullptr, 13000);
}

}  // namespace standin
