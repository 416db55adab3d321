// A build of torch for CPUs refuses even fake CUDA tensors, because autograd asks for their device's streams.
// This gives it one device, with one stream on which nothing ever waits. fake_cuda.py builds and loads it.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using c10::Device;
using c10::Stream;

const Device kOnlyGpu(c10::kCUDA, 0);

class OneGpu final : public c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  Device getDevice() const override { return kOnlyGpu; }
  Device exchangeDevice(Device) const override { return kOnlyGpu; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kOnlyGpu); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(kOnlyGpu); }
  void record(void**, const Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

class NoDriver final : public at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
};

// This runs as the library is loaded.
const bool kRegistered = [] {
  c10::impl::registerDeviceGuard(c10::kCUDA, new OneGpu);
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<NoDriver>(); });
  return true;
}();

}  // namespace
