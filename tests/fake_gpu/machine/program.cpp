// Runs the kernels that translator.py made from a code object. FAKE_GPU_PROGRAMS names their folder.
#include <fstream>
#include <memory>
#include <sstream>

#include "gpu/kernels.h"
#include "machine/counts.h"
#include "machine/wave.h"
#include "runtime/memory.h"

namespace fake_gpu {

Counter* counter = nullptr;

namespace {

struct Program {
  std::string name;
  u32 threads;
  u32 argument_bytes;
  u32 shared_bytes;
  u32 vector_registers;
  u32 first_id_register;
  std::array<bool, 3> has_id;
  std::vector<Instruction> instructions;
};

const Handlers& handlers() {
  static const Handlers all = [] {
    Handlers handlers;
    add_scalar_handlers(handlers);
    add_vector_handlers(handlers);
    add_memory_handlers(handlers);
    return handlers;
  }();
  return all;
}

Program parse(const std::string& name, std::istream& in) {
  Program program;
  program.name = name;
  in >> program.threads >> program.argument_bytes >> program.shared_bytes >> program.vector_registers >>
      program.first_id_register;
  for (bool& has : program.has_id) in >> has;
  for (std::string opcode; in >> opcode;) {
    if (!handlers().contains(opcode)) fault(name + " uses " + opcode + ", which is not modelled");
    Instruction& next = program.instructions.emplace_back();
    next.run = handlers().at(opcode);
    u32 operands = 0;
    in >> next.cycles >> next.bytes >> next.offset >> next.relations >> next.row_xmask >> next.op_sel >>
        next.op_sel_hi >> next.neg_lo >> next.neg_hi >> operands;
    for (u32 i = 0; i < operands; ++i) {
      Operand& o = next.operands.at(i);
      in >> o.kind >> o.index >> o.registers >> o.high >> o.negate >> o.absolute >> o.value >> o.half_value;
    }
    if (!in) fault("the translation of " + name + " is damaged");
  }
  return program;
}

u32 crc32(const std::vector<u8>& bytes) {
  u32 crc = ~0u;
  for (const u8 byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc;
}

// Lets kernels read a host's buffer for a while.
struct Constants {
  explicit Constants(const std::vector<u8>& bytes) : start(bytes.data()) {
    add_region(start, bytes.size(), Kind::Constant);
  }
  ~Constants() { remove_region(start, Kind::Constant); }
  const u8* start;
};

class Execution {
 public:
  Execution(const Program& program, const std::vector<u8>& image, const Launch& launch)
      : program_(program), launch_(launch), image_(image), waves_(launch.threads / 32) {
    if (launch.threads != program.threads || launch.arguments.size() != program.argument_bytes) {
      fault("a launch does not fit " + program.name);
    }
  }

  // All the workgroups that have this y.
  void run_layer(u32 layer, u32 axis = 1) {
    for (u32 z = 0; z < launch_.grid[2]; ++z) {
      for (u32 i = 0; i < launch_.grid[1 - axis]; ++i) run_workgroup({axis ? i : layer, axis ? layer : i, z});
    }
  }

 private:
  // The compiler may widen a load of arguments up to the next 16 bytes.
  std::vector<u8> padded_arguments() const {
    std::vector<u8> arguments = launch_.arguments;
    arguments.resize((arguments.size() + 15) / 16 * 16, 0xff);
    return arguments;
  }

  // Whatever the hardware leaves undefined is all ones.
  void start(Wave& wave, u32 index, std::array<u32, 3> id) {
    std::memset(wave.vector, 0xff, program_.vector_registers * sizeof wave.vector[0]);
    std::memset(wave.scalar, 0xff, sizeof wave.scalar);
    for (u32 lane = 0; lane < 32; ++lane) wave.vector[0][lane] = 32 * index + lane;
    std::memcpy(wave.scalar, &arguments_.start, 8);
    for (u32 axis = 0, next = program_.first_id_register; axis < 3; ++axis) {
      if (program_.has_id[axis]) wave.scalar[next++] = id[axis];
    }
    wave.next = 0;
    wave.state = Wave::State::AtBarrier;
    wave.image_address = reinterpret_cast<u64>(image_.start);
    wave.shared = &shared_;
  }

  void run_workgroup(std::array<u32, 3> id) {
    shared_.assign(program_.shared_bytes, 0xff);
    for (u32 i = 0; i < waves_.size(); ++i) start(waves_[i], i, id);
    for (std::size_t ended = 0; ended < waves_.size();) {
      for (Wave& wave : waves_) {
        if (wave.state == Wave::State::Ended) continue;
        for (wave.state = Wave::State::Running; wave.state == Wave::State::Running;) step(wave);
        ended += wave.state == Wave::State::Ended;
      }
    }
  }

  void step(Wave& wave) {
    const std::size_t place = wave.next++;
    const Instruction& instruction = program_.instructions.at(place);
    instruction.run(wave, instruction);
    if (!counter) return;
    if (!counter->has_run[place]) counter->code_bytes += instruction.bytes;
    counter->has_run[place] = true;
    counter->counts.instructions += 1;
    counter->counts.cycles += instruction.cycles;
    counter->counts.wmmas += instruction.run == wmma_;
  }

  const Program& program_;
  const Launch& launch_;
  const std::vector<u8> argument_bytes_ = padded_arguments();
  const Constants arguments_{argument_bytes_}, image_;
  const Handler wmma_ = handlers().at("v_wmma_f32_16x16x16_f16");
  std::vector<Wave> waves_;
  std::vector<u8> shared_;
};

// Layers along it are alike. Those of a product are its tiles of weights.
u32 layer_axis(const std::string& name, const Launch& launch) {
  if (!name.starts_with("matmul_") || name == "matmul_stage") return 1;
  return reinterpret_cast<const haloq::gpu::Product*>(launch.arguments.data())->groups ? 0 : 1;
}

// Runs the first two layers of the grid, and takes each further one to add what the second added.
void count(Execution& execution, const Program& program, const Launch& launch, const char* path) {
  const std::string& name = program.name;
  Counter running;
  running.has_run.resize(program.instructions.size());
  counter = &running;
  const u32 axis = layer_axis(name, launch);
  execution.run_layer(0, axis);
  const Counts first = running.counts;
  if (launch.grid[axis] > 1) execution.run_layer(1, axis);
  counter = nullptr;
  std::ofstream out(path, std::ios::app);
  out << "{\"kernel\": \"" << name << '"';
  const auto write = [&](const char* key, u64 Counts::* field) {
    const u64 second = running.counts.*field - first.*field;
    out << ", \"" << key << "\": " << first.*field + second * (launch.grid[axis] - 1);
  };
  write("instructions", &Counts::instructions);
  write("cycles", &Counts::cycles);
  write("wmmas", &Counts::wmmas);
  write("read_bytes", &Counts::read_bytes);
  write("written_bytes", &Counts::written_bytes);
  write("weight_bytes", &Counts::weight_bytes);
  write("weight_loads", &Counts::weight_loads);
  write("weight_lines", &Counts::weight_lines);
  out << ", \"code_bytes\": " << running.code_bytes;
  out << ", \"workgroups\": " << u64{launch.grid[0]} * launch.grid[1] * launch.grid[2] << "}\n";
}

}  // namespace

Function find_function(const std::vector<u8>& image, const std::string& name) {
  const char* folder = std::getenv("FAKE_GPU_PROGRAMS");
  std::ifstream in(std::string(folder ? folder : ".") + "/" + std::to_string(crc32(image)) + "/" + name);
  if (!in) return {};
  return [&image, program = std::make_shared<Program>(parse(name, in))](const Launch& launch) {
    Execution execution(*program, image, launch);
    if (const char* path = std::getenv("FAKE_GPU_COUNTS")) return count(execution, *program, launch, path);
    for (u32 y = 0; y < launch.grid[1]; ++y) execution.run_layer(y);
  };
}

}  // namespace fake_gpu
