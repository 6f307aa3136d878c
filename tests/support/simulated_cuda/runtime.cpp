// What a CPU build of torch lacks in C++ before it accepts a CUDA tensor: a device guard, allocators and hooks.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>
#include <map>
#include <mutex>

extern "C" {
int device_count = 1;
int64_t allocated_bytes[128], peak_bytes[128], reserved_bytes[128];  // By device.
}

namespace {
using namespace c10;

thread_local DeviceIndex current = 0;

// Streams are modelled in Python. The autograd engine sees one for each device, on which all is always done.
struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kCUDA, current}; }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

template <DeviceType kind>
struct Memory final : Allocator {
  static inline std::mutex& lock = *new std::mutex;  // Never destroyed, for tensors outlive static objects.
  static inline auto& blocks = *new std::map<const char*, std::pair<size_t, DeviceIndex>>;

  DataPtr allocate(size_t size) override {
    Device device = kind == kCUDA ? Device(kCUDA, current) : Device(kCPU);
    if (size == 0) return {nullptr, device};
    char* block = static_cast<char*>(std::aligned_alloc(512, (size + 511) / 512 * 512));
    TORCH_CHECK_WITH(OutOfMemoryError, block, "CUDA out of memory.");
    // NaN as a float, so that reading unwritten memory shows. The rest of a huge block costs nothing until it is used.
    std::memset(block, 0xff, std::min<size_t>(size, 16 << 20));
    std::lock_guard guard(lock);
    blocks[block] = {size, current};
    if (kind == kCUDA) {
      peak_bytes[current] = std::max(peak_bytes[current], allocated_bytes[current] += size);
      reserved_bytes[current] = std::max(reserved_bytes[current], allocated_bytes[current]);
    }
    return {block, block, release, device};
  }
  static void release(void* block) {
    std::lock_guard guard(lock);
    auto [size, index] = std::pair(blocks.extract(static_cast<char*>(block)).mapped());
    if (kind == kCUDA) allocated_bytes[index] -= size;
    std::free(block);
  }
  static bool holds(const char* address) {
    std::lock_guard guard(lock);
    auto block = blocks.upper_bound(address);
    return block != blocks.begin() && (--block, address < block->first + block->second.first);
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

Memory<kCUDA> device_memory;
Memory<kCPU> pinned_memory;
}  // namespace

namespace at {
// torch looks the hooks up by this name.
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return device_count > 0; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void* data) const override { return pinned_memory.holds(static_cast<const char*>(data)); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(kCUDA, &device_memory)
}  // namespace at

extern "C" {
int get_device() { return current; }
void set_device(int index) { current = index; }

// Gives a CPU tensor that nobody else holds a storage on the device. False means that there is no memory for it.
bool move_to_device(TensorImpl* tensor, int index, bool with_contents) try {
  size_t size = tensor->storage().nbytes();
  DeviceGuard on_device(Device(kCUDA, index));
  DataPtr block = device_memory.allocate(size);
  if (with_contents && size) std::memcpy(block.get(), tensor->storage().data(), size);
  tensor->set_storage_keep_dtype(Storage(Storage::use_byte_size_t(), size, std::move(block), &device_memory, true));
  tensor->_change_backend_component_keys(Device(kCUDA, index));
  return true;
} catch (const OutOfMemoryError&) {
  return false;
}
}
