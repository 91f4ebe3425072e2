// Handlers as a library would write them, against the headers that jaxlib ships.
#include <cstring>
#include <memory>
#include <string>

#include "xla/ffi/api/ffi.h"

using namespace xla::ffi;
using Out = Result<AnyBuffer>;
#define HANDLER XLA_FFI_DEFINE_HANDLER_SYMBOL

// Gives the bytes of its operand as they lie in memory.
static Error bytes(AnyBuffer x, Out y) {
  std::memcpy(y->untyped_data(), x.untyped_data(), y->size_bytes());
  return Error::Success();
}
HANDLER(Bytes, bytes, Ffi::Bind().Arg<AnyBuffer>().Ret<AnyBuffer>());

static Error attributes(Dictionary all, ResultBufferR1<F32> y) {
  float* next = y->typed_data();
  *next++ = all.get<float>("single").value();
  *next++ = all.get<double>("double").value();
  *next++ = all.get<int8_t>("signed").value();
  *next++ = all.get<uint32_t>("unsigned").value();
  *next++ = all.get<bool>("flag").value();
  *next++ = all.get<std::string_view>("text").value().size();
  *next++ = all.get<Span<const int32_t>>("array").value().back();
  *next++ = all.get<Dictionary>("nested").value().get<int64_t>("inner").value();
  return Error::Success();
}
HANDLER(Attributes, attributes, Ffi::Bind().Attrs().Ret<BufferR1<F32>>());

static Error increment(Buffer<S32> x, ResultBuffer<S32> y) {
  if (x.typed_data() != y->typed_data()) return Error::Internal("not in place");
  if (*x.typed_data() < 0) return Error::InvalidArgument("negative");
  ++*y->typed_data();
  return Error::Success();
}
HANDLER(Increment, increment, Ffi::Bind().Arg<Buffer<S32>>().Ret<Buffer<S32>>());

extern "C" {
int64_t digits = 0;
int64_t live_states = 0;
}
static Error append(int64_t digit) {
  digits = 10 * digits + digit;
  return Error::Success();
}
HANDLER(Append, append, Ffi::Bind().Attr<int64_t>("digit"));

struct Count {
  static TypeId id;
  explicit Count(int64_t value) : value(value) { ++live_states; }
  ~Count() { --live_states; }
  int64_t value;
};
TypeId Count::id = {};
static TypeInfo count_info = MakeTypeInfo<Count>();
extern "C" void* count_type_id() { return &Count::id; }
extern "C" void* count_type_info() { return &count_info; }

static ErrorOr<std::unique_ptr<Count>> start(int64_t first) { return std::make_unique<Count>(first); }
static Error skip(Count* count) { return ++count->value, Error::Success(); }
static Error take(Count* count, ResultBuffer<S32> y) { return *y->typed_data() = count->value++, Error::Success(); }
HANDLER(Start, start, Ffi::BindInstantiate().Attr<int64_t>("first"));
HANDLER(Skip, skip, Ffi::BindInitialize().Ctx<State<Count>>());
HANDLER(Take, take, Ffi::Bind().Ctx<State<Count>>().Ret<Buffer<S32>>());

static Future later(ThreadPool pool, Buffer<S32> x, ResultBuffer<S32> y) {
  Promise promise;
  Future future(promise);
  pool.Schedule([promise, from = x.typed_data(), to = y->typed_data()]() mutable {
    *to = 2 * *from;
    *from ? promise.SetAvailable() : promise.SetError(Error::InvalidArgument("zero"));
  });
  return future;
}
HANDLER(Later, later, Ffi::Bind().Ctx<ThreadPool>().Arg<Buffer<S32>>().Ret<Buffer<S32>>());

static Error by_scratch(ScratchAllocator scratch, AnyBuffer x, Out y) {
  void* between = scratch.Allocate(x.size_bytes(), 1024).value();
  if (reinterpret_cast<uintptr_t>(between) % 1024) return Error::Internal("not aligned");
  std::memcpy(y->untyped_data(), std::memcpy(between, x.untyped_data(), x.size_bytes()), x.size_bytes());
  return Error::Success();
}
HANDLER(ByScratch, by_scratch, Ffi::Bind().Ctx<ScratchAllocator>().Arg<AnyBuffer>().Ret<AnyBuffer>());

// The same on a GPU. It is given the address of cuMemcpyDtoDAsync, so that it needs no toolkit.
static Error on_stream(void* stream, ScratchAllocator scratch, int64_t function, AnyBuffer x, Out y) {
  auto copy = reinterpret_cast<int (*)(void*, void*, size_t, void*)>(function);
  void* between = scratch.Allocate(x.size_bytes()).value();
  ++digits;
  int status = copy(between, x.untyped_data(), x.size_bytes(), stream);
  status |= copy(y->untyped_data(), between, x.size_bytes(), stream);
  return status ? Error::Internal("no copy") : Error::Success();
}
HANDLER(OnStream, on_stream,
        Ffi::Bind().Ctx<PlatformStream<void*>>().Ctx<ScratchAllocator>().Attr<int64_t>("function")
            .Arg<AnyBuffer>().Ret<AnyBuffer>());

// As XLA's own handlers do, it takes an object from the internal table, and uses it.
extern "C" XLA_FFI_Error* Internal(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return Bytes(frame);  // which describes it
  using Getter = XLA_FFI_Error** (*)(void*);
  return *reinterpret_cast<const Getter*>(frame->api->internal_api)[8](frame->ctx);
}
