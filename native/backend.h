// What the CPU and the GPU have in common: memory, a queue of operations, and waits.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <variant>

#include "operations.h"

namespace haloq {

template <class, class... Operations>
using OneOfTheRest = std::variant<Operations...>;
#define HALOQ_LIST(Op, name) , Op
using Operation = OneOfTheRest<void HALOQ_OPERATIONS(HALOQ_LIST)>;

// Inside a function that has `operation`, HALOQ_OPERATIONS(HALOQ_CALL) calls name(op, context).
#define HALOQ_CALL(Op, name) \
  if (const Op* op = std::get_if<Op>(&operation)) return name(*op, context);

// Throws std::invalid_argument if the operands' types or shapes do not fit together.
void check(const Operation& operation);

// One allocation. Its destructor frees it, once queued work is done with it.
struct Buffer {
  virtual ~Buffer() = default;
  u8* data = nullptr;  // as operations address it; aligned to 256 bytes
  u8* host = nullptr;  // as the host addresses it, or null if it cannot
};

// Launches that were noted and not run. It holds addresses only: their tensors must outlive its replays.
struct Graph {
  virtual ~Graph() = default;
  virtual i64 launches() const = 0;
};

inline void refuse_if_recording(bool recording) {
  if (recording) throw std::logic_error("only launches can be recorded");
}

// Used from one thread at a time. Work runs in the order in which it was queued.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  virtual bool exact() const = 0;

  // The contents are undefined.
  virtual std::shared_ptr<Buffer> allocate(i64 bytes) = 0;
  // Memory for weights. Where the back end can, it has a `host` address, aligned to 4 KiB, that the disk may
  // fill while no queued work reads those bytes.
  virtual std::shared_ptr<Buffer> allocate_arena(i64 bytes) = 0;

  // Queues a copy. `from` may be reused as soon as this returns.
  virtual void upload(u8* to, const void* from, i64 bytes) = 0;
  // Waits for all queued work, then copies.
  virtual void download(void* to, const u8* from, i64 bytes) = 0;

  // Allocates nothing: temporaries lie in a workspace whose size was fixed at construction.
  virtual void launch(const Operation& operation) = 0;

  // A fence stands for all the work queued so far. Later fences are never smaller, and 0 is always reached.
  virtual i64 fence() = 0;
  virtual bool reached(i64 fence) = 0;
  virtual void wait(i64 fence) = 0;

  // Between these two, launches are only noted. Copies to and from the host, fences, waits and replays throw.
  virtual void start_recording() = 0;
  virtual std::shared_ptr<Graph> stop_recording() = 0;
  // Queues the launches again, with the arguments that they had.
  virtual void replay(Graph& graph) = 0;

  // Whether a GPU replays a graph as one launch, or kernel by kernel. The bits are the same.
  bool graphs = true;
};

}  // namespace haloq
