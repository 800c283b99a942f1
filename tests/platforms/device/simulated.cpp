// A simulated accelerator for a CPU build of torch, registered both as CUDA and as PrivateUse1.
//
// It keeps to CUDA's rules, and within them is as unhelpful as it may be:
// - Device addresses are not canonical, so a host that touches one gets SIGSEGV.
// - Work runs as late as it can: only when the host waits for it, directly or through an event.
// - Streams are ordered only by events.
// - Freed memory goes at once to the next allocation on its stream, as in torch's allocator.
// - Pinned allocations are rounded up to a power of two and never returned, as in torch's.
#include <ATen/EmptyTensor.h>
#include <ATen/InferSize.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <bit>
#include <deque>
#include <map>
#include <mutex>

// Python reads and sets these. See `Counters` in simulated.py.
extern "C" {
struct {
  int64_t used, peak, limit = INT64_MAX, pinned, waits, pending, failed_call, host_alignment = 1;
} counters;
}

namespace {
using at::Tensor;
using c10::DeviceType;
constexpr uintptr_t TAG = uintptr_t(1) << 60;
constexpr int DEVICES = 2;
constexpr int UNWRITTEN = 0xAB;

std::recursive_mutex lock;
using Hold = std::lock_guard<std::recursive_mutex>;

// Streams and events

struct Queue {
  std::deque<std::function<void()>> work;
  int64_t queued = 0, done = 0;
  std::multimap<size_t, void*> free_blocks;

  void add(std::function<void()> job) {
    work.push_back(std::move(job));
    ++queued, ++counters.pending;
  }
  void run_until(int64_t position) {
    c10::InferenceMode inference;
    while (done < position) {
      auto job = std::move(work.front());
      work.pop_front();
      job();
      ++done, --counters.pending;
    }
  }
};

struct Event {
  Queue* queue;
  int64_t position;
};

// Never destroyed, since tensors outlive static destructors.
auto& queues = *new std::map<std::pair<int, int64_t>, Queue>;
int64_t last_stream = 0;
thread_local c10::DeviceIndex current_device = 0;
thread_local int64_t current_stream[DEVICES] = {};
thread_local bool in_kernel = false;

Queue& current_queue(int device) { return queues[{device, current_stream[device]}]; }
Queue& queue_of(const c10::Stream& stream) { return queues[{stream.device_index(), stream.id()}]; }

void wait_for(Queue& queue, int64_t position) {
  counters.waits += !in_kernel;
  queue.run_until(position);
  if (counters.pending) return;
  for (auto& [_, idle] : queues)
    for (auto& [size, block] : std::exchange(idle.free_blocks, {})) free(block);
}

template <DeviceType T> struct Guard : c10::impl::DeviceGuardImplInterface {
  static int index(c10::Device d) { return d.has_index() ? d.index() : current_device; }
  static c10::Stream stream(c10::Device d, int64_t id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(T, index(d)), id);
  }
  DeviceType type() const override { return T; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  c10::Device getDevice() const override { return {T, current_device}; }
  void uncheckedSetDevice(c10::Device d) const noexcept override { current_device = index(d); }
  void setDevice(c10::Device d) const override {
    TORCH_CHECK(d.index() < DEVICES, "invalid device ordinal");
    current_device = index(d);
  }
  c10::Device exchangeDevice(c10::Device d) const override {
    auto before = getDevice();
    setDevice(d);
    return before;
  }

  c10::Stream getStream(c10::Device d) const override { return stream(d, current_stream[index(d)]); }
  c10::Stream getDefaultStream(c10::Device d) const override { return stream(d, 0); }
  c10::Stream getNewStream(c10::Device d, int) const override { return stream(d, ++last_stream); }
  c10::Stream exchangeStream(c10::Stream s) const override {
    return stream(s.device(), std::exchange(current_stream[s.device_index()], s.id()));
  }
  void synchronizeStream(const c10::Stream& s) const override {
    Hold hold(lock);
    wait_for(queue_of(s), queue_of(s).queued);
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    Hold hold(lock);
    for (auto& [key, queue] : queues)
      if (key.first == (device < 0 ? current_device : device)) wait_for(queue, queue.queued);
  }

  void record(void** event, const c10::Stream& s, c10::DeviceIndex, c10::EventFlag) const override {
    Hold hold(lock);
    delete static_cast<Event*>(*event);
    *event = new Event{&queue_of(s), queue_of(s).queued};
  }
  void block(void* event, const c10::Stream& s) const override {
    Hold hold(lock);
    if (event) queue_of(s).add([seen = *static_cast<Event*>(event)] { seen.queue->run_until(seen.position); });
  }
  void synchronizeEvent(void* event) const override {
    Hold hold(lock);
    if (auto* recorded = static_cast<Event*>(event)) wait_for(*recorded->queue, recorded->position);
  }
  bool queryEvent(void* event) const override {
    auto* recorded = static_cast<Event*>(event);
    return !recorded || recorded->queue->done >= recorded->position;
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

// Memory

void* untagged(const void* address) { return (void*)(uintptr_t(address) & ~TAG); }

struct DeviceAllocator : c10::Allocator {
  struct Block {
    Queue* queue;
    size_t size;
    void* address;
  };
  DeviceType type;
  explicit DeviceAllocator(DeviceType type) : type(type) {}

  c10::DataPtr allocate(size_t size) override {
    c10::Device device(type, current_device);
    if (!size) return {nullptr, device};
    Hold hold(lock);
    TORCH_CHECK_WITH(OutOfMemoryError, counters.used + int64_t(size) <= counters.limit, "out of memory");
    counters.peak = std::max(counters.peak, counters.used += size);
    auto& queue = current_queue(current_device);
    auto reused = queue.free_blocks.extract(size);
    void* address = reused ? reused.mapped() : memset(malloc(size), UNWRITTEN, size);
    return {(void*)(uintptr_t(address) | TAG), new Block{&queue, size, address}, release, device};
  }
  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    Hold hold(lock);
    counters.used -= block->size;
    if (!counters.pending) return free(block->address);
    block->queue->free_blocks.emplace(block->size, block->address);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    memcpy(untagged(to), untagged(from), size);
  }
};

auto& pinned_ranges = *new std::map<const char*, size_t>;
auto& free_pinned = *new std::multimap<size_t, void*>;

bool is_pinned(const void* address) {
  Hold hold(lock);
  auto range = pinned_ranges.upper_bound((const char*)address);
  return range != pinned_ranges.begin() && (--range, address < range->first + range->second);
}

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t wanted) override {
    Hold hold(lock);
    size_t size = std::bit_ceil(wanted);
    auto reused = free_pinned.extract(size);
    void* address = memset(reused ? reused.mapped() : malloc(size), UNWRITTEN, size);
    if (!reused) counters.pinned += pinned_ranges[(char*)address] = size;
    return {address, address, release, at::kCPU};
  }
  static void release(void* address) {
    Hold hold(lock);
    free_pinned.emplace(pinned_ranges[(char*)address], address);
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  at::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
};

// Operators

// The same bytes as a CPU tensor. It does not keep the device's memory alive, as no kernel does.
Tensor on_host(const Tensor& t) {
  if (t.is_cpu()) return t;
  auto options = at::TensorOptions(t.dtype()).device(at::kCPU);
  auto view = at::from_blob(untagged(t.const_data_ptr()), t.sizes(), t.strides(), options);
  view._set_conj(t.is_conj());
  view._set_neg(t.is_neg());
  return view;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  Hold hold(lock);
  c10::InferenceMode inference;
  const Tensor& on_device = from.is_cpu() ? to : from;
  auto& queue = current_queue(on_device.device().index());
  bool crosses = from.is_cpu() || to.is_cpu();
  // MPS asserts this of the memory that it copies to.
  TORCH_CHECK(!to.is_cpu() || uintptr_t(to.const_data_ptr()) % counters.host_alignment == 0, "unaligned copy");
  if (crosses && !in_kernel && (!on_device.is_contiguous() || (non_blocking && from.dtype() != to.dtype()))) {
    c10::DeviceGuard guard(on_device.device());
    c10::GetAllocator(on_device.device().type())->allocate(on_device.nbytes());  // torch's temporary
  }
  // Between two devices, torch has each one's current stream wait for the other's.
  auto& other = crosses ? queue : current_queue(to.device().index());
  if (&other != &queue) queue.add([&other, position = other.queued] { other.run_until(position); });
  // Pageable memory is read at once, and pinned memory when the copy runs.
  bool is_direct = crosses && non_blocking && is_pinned((from.is_cpu() ? from : to).const_data_ptr());
  Tensor source = from.is_cpu() && !is_direct ? from.clone() : on_host(from);
  queue.add([target = on_host(to), source] { target.copy_(source); });
  if (&other != &queue) other.add([&queue, position = queue.queued] { queue.run_until(position); });
  bool blocks = to.is_cpu() ? !is_direct : from.is_cpu() && !non_blocking && !in_kernel;
  if (blocks) wait_for(queue, queue.queued);
  return to;
}

Tensor& copy_to_cuda(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta()) return to;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  copy_from(from, to, non_blocking);
  return to;
}

const Tensor& resize(const Tensor& t, at::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (t.sizes() != size) t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t bytes = at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
  auto* storage = t.storage().unsafeGetStorageImpl();
  if (bytes <= storage->nbytes()) return t;
  Hold hold(lock);
  c10::DeviceGuard guard(t.device());
  auto larger = storage->allocator()->allocate(bytes);
  if (size_t kept = storage->nbytes())
    current_queue(current_device).add([to = untagged(larger.get()), from = untagged(storage->data()), kept] {
      memcpy(to, from, kept);
    });
  storage->set_data_ptr_noswap(std::move(larger));
  storage->set_nbytes(bytes);
  return t;
}

Tensor& set(Tensor& t, at::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  TORCH_CHECK(t.device() == storage.device(), "tensor on ", t.device(), ", storage on ", storage.device());
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.size() == size.size() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  resize(t, size, {});
  return t;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, resize(to, from.sizes(), {}), false);
}

at::Scalar item(const Tensor& t) { return t.cpu().item(); }

// Any other operator is computed on the CPU, and its result is queued like a kernel's.
void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  TORCH_CHECK(!std::exchange(counters.failed_call, 0), "CUDA error: left by an earlier call");
  auto restore = c10::make_scope_exit([before = std::exchange(in_kernel, true)] { in_kernel = before; });
  at::native::cpu_fallback(op, stack, true);
}

template <DeviceType T, c10::DispatchKey K> struct Backend {
  using Type = std::optional<at::ScalarType>;
  using Layout = std::optional<at::Layout>;
  using Where = std::optional<at::Device>;
  using Pin = std::optional<bool>;

  static Tensor empty(at::IntArrayRef size, Type type, Layout, Where device, Pin, std::optional<at::MemoryFormat> format) {
    c10::DeviceGuard guard(*device);
    return at::detail::empty_generic(size, c10::GetAllocator(T), c10::DispatchKeySet(K), c10::dtype_or_default(type), format);
  }
  static Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Type type, Layout, Where device, Pin) {
    c10::DeviceGuard guard(*device);
    return at::detail::empty_strided_generic(size, stride, c10::GetAllocator(T), c10::DispatchKeySet(K), c10::dtype_or_default(type));
  }
  static void install(torch::Library& m) {
    c10::SetAllocator(T, new DeviceAllocator(T));
    c10::impl::DeviceGuardImplRegistrar(T, new Guard<T>);
    m.impl("empty.memory_format", empty);
    m.impl("empty_strided", empty_strided);
    m.impl("as_strided", at::native::as_strided_tensorimpl);
    m.impl("view", at::native::view);
    m.impl("unfold", at::native::unfold);
    m.impl("view_as_real", at::native::view_as_real);
    m.impl("view_as_complex", at::native::view_as_complex);
    m.impl("_reshape_alias", at::native::_reshape_alias);
    m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
    m.impl("set_.source_Tensor", at::native::set_tensor_);
    m.impl("set_.source_Storage_storage_offset", set);
    m.impl("resize_", resize);
    m.impl("_local_scalar_dense", item);
    m.impl("_copy_from", copy_from);
    m.impl("_copy_from_and_resize", copy_and_resize);
  }
};
}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  Backend<DeviceType::PrivateUse1, c10::DispatchKey::PrivateUse1>::install(m);
}
TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  Backend<DeviceType::CUDA, c10::DispatchKey::CUDA>::install(m);
  m.impl("copy_", copy_to_cuda);  // torch's own would look for a compiled CUDA kernel
}
// Without these, copying a conjugate view calls itself for ever.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&kernel>()); }
TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&kernel>()); }

// cudaHostRegister and cudaHostUnregister, with their error codes.
extern "C" int host_register(const char* address, size_t size, unsigned) {
  Hold hold(lock);
  if (!size || is_pinned(address)) return counters.failed_call = size ? 712 : 1;
  counters.pinned += pinned_ranges[address] = size;
  return 0;
}

extern "C" int host_unregister(const char* address) {
  Hold hold(lock);
  auto range = pinned_ranges.extract(address);
  if (!range) return counters.failed_call = 713;
  counters.pinned -= range.mapped();
  return 0;
}
