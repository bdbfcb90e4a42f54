#include "runtime/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>
#include <mutex>
#include <vector>

#include "core/capture.h"
#include "runtime/device.h"

namespace softnpu::runtime {
namespace {

using State = GeneratorState;

// The chip's offsets move in fours.
constexpr uint64_t kOffsetStep = 4;

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  DeviceGenerator(c10::DeviceIndex device, State state)
      : GeneratorImpl({kNpu, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state_(state) {}

  void set_current_seed(uint64_t seed) override {
    check_reseeding(seed);
    state_ = {seed, 0};
  }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t get_offset() const override { return state_.offset; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetStep == 0, "A generator's offset must be a multiple of 4, but got ",
                offset);
    state_.offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "An npu generator's state has ", sizeof(State),
                " bytes, but got ", bytes.numel());
    State state;
    std::memcpy(&state, bytes.data(), sizeof(State));
    check_reseeding(state.seed);
    set_offset(state.offset);
    state_.seed = state.seed;
  }

  State advance() {
    const std::scoped_lock lock(mutex_);
    const State before = state_;
    state_.offset += kOffsetStep;
    return before;
  }

 private:
  // A graph records offsets only. It takes the seed that the generator has at each replay.
  void check_reseeding(uint64_t seed) const {
    TORCH_CHECK(seed == state_.seed || !core::is_recording(),
                "A generator's seed cannot change while a graph is being captured.");
  }

  DeviceGenerator* clone_impl() const override {
    return new DeviceGenerator(device().index(), state_);
  }

  State state_;
};

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

// SplitMix64's output function.
uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Fills the engine's whole state. Its own seeding takes only 32 bits, so among some 100,000
// operators two would draw the same numbers.
void key_engine(at::mt19937& engine, State state) {
  const uint64_t key = state.key();
  at::mt19937_data_pod data;
  for (size_t i = 0; i < data.state_.size(); i += 2) {
    const uint64_t bits = mix(key + i * kGoldenRatio);
    std::memcpy(&data.state_[i], &bits, sizeof(bits));
  }
  data.seed_ = key;
  data.seeded_ = true;
  data.left_ = at::MERSENNE_STATE_N;
  data.next_ = 0;
  engine.set_data(data);
}

}  // namespace

uint64_t GeneratorState::key() const { return mix(mix(seed + kGoldenRatio) + offset); }

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<DeviceGenerator>(device, State{});
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (c10::DeviceIndex index = 0; index < kMaxDevices; ++index) {
      all->push_back(new_generator(index));
      all->back().seed();
    }
    return all;
  }();
  return generators->at(device);
}

GeneratorState advance_default_generator(c10::DeviceIndex device) {
  return default_generator(device).get<DeviceGenerator>()->advance();
}

at::Generator host_generator_for_draw(const std::optional<at::Generator>& generator,
                                      c10::DeviceIndex device) {
  const at::Generator& source =
      generator && generator->defined() ? *generator : default_generator(device);
  TORCH_CHECK(source.device().type() == kNpu,
              "Expected a 'npu' device type for generator but found '", source.device().type(),
              "'");
  const State state = source.get<DeviceGenerator>()->advance();

  thread_local const at::Generator host = at::detail::createCPUGenerator();
  thread_local at::mt19937 engine;
  auto* impl = host.get<at::CPUGeneratorImpl>();
  // The first draw after seeding equals the CPU's, which lets tests compare random operators.
  if (state.offset == 0) {
    impl->set_current_seed(state.seed);
  } else {
    key_engine(engine, state);
    impl->set_engine(engine);
    impl->set_next_float_normal_sample(std::nullopt);
    impl->set_next_double_normal_sample(std::nullopt);
  }
  return host;
}

}  // namespace softnpu::runtime
