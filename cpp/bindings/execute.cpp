#include "bindings/execute.hpp"

#include "bindings/python.hpp"
#include "runtime/executor.hpp"

namespace fusedloss {
namespace {

class PythonExecutor final : public Executor {
 public:
  using Executor::Executor;

  void release_gil() {
    caller_ = std::this_thread::get_id();
    next_poll_ = Clock::now() + kPollPeriod;
    state_ = PyEval_SaveThread();
  }

  void take_gil() {
    or_park([&] {
      PyEval_RestoreThread(state_);
      return 0;
    });
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPollPeriod{100};

  bool should_stop() override {
    if (!state_ || std::this_thread::get_id() != caller_ || Clock::now() < next_poll_) return false;
    take_gil();
    const bool raised = PyErr_CheckSignals() != 0;
    PyEval_SaveThread();
    next_poll_ = Clock::now() + kPollPeriod;
    return raised;
  }

  PyThreadState* state_ = nullptr;
  std::thread::id caller_;
  Clock::time_point next_poll_;
};

}  // namespace

Outcome execute(Run kernel, const Job& job, int threads, bool brief) {
  Outcome outcome;
  PythonExecutor executor(threads);
  if (!brief) executor.release_gil();
  const Status status = executor.run(kernel, job, outcome);
  if (!brief) executor.take_gil();
  if (PyErr_Occurred()) throw py::error_already_set();
  if (status == Status::kOutOfMemory) throw std::bad_alloc();
  return outcome;
}

}  // namespace fusedloss
