// A backend with NCCL's manners, on the CPU.
//
// A call returns once it is queued, with a null Work unless it is asynchronous. One thread, the
// "device", runs the queue in order. Results reach the caller's tensors only when the host
// synchronises, which it does by spinning. Calls that do not match hang instead of failing.
// The ranks exchange their data through the group's store.

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/python.h>

#include <pybind11/chrono.h>

#include <atomic>
#include <deque>
#include <thread>

using namespace c10d;
using Tensors = std::vector<at::Tensor>;
using Task = std::function<void()>;

static void rest() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

struct Device {
  std::mutex mutex;
  std::deque<Task> queue, results;
  std::atomic<int64_t> outstanding{0};

  static Device& get() {
    static Device* device = new Device;  // never destroyed: its thread may hang for ever
    return *device;
  }

  Device() {
    std::thread([this] {
      while (true) {
        if (Task task = take(queue)) {
          task();
          outstanding--;
        } else {
          rest();
        }
      }
    }).detach();
  }

  void put(std::deque<Task>& tasks, Task task) {
    std::lock_guard<std::mutex> lock(mutex);
    tasks.push_back(std::move(task));
  }

  Task take(std::deque<Task>& tasks) {
    std::lock_guard<std::mutex> lock(mutex);
    if (tasks.empty()) return nullptr;
    Task task = std::move(tasks.front());
    tasks.pop_front();
    return task;
  }

  void launch(Task task) {
    outstanding++;
    put(queue, std::move(task));
  }

  void synchronize() {
    while (outstanding > 0) std::this_thread::yield();
    while (Task result = take(results)) result();
  }
};

struct Counters {
  std::atomic<int64_t> enqueued{0}, completed{0};
};
static std::deque<Counters>& counters = *new std::deque<Counters>;

struct Queued : Work {
  Tensors outputs;
  explicit Queued(Tensors tensors) : outputs(std::move(tensors)) {}

  // Waiting only orders streams. But torch reads the integers that it exchanges right away, which
  // on a GPU is a copy to the host, and so a synchronisation.
  bool wait(std::chrono::milliseconds) override {
    if (!outputs.empty() && !outputs[0].is_floating_point()) Device::get().synchronize();
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    future->markCompleted(c10::IValue(outputs));
    return future;
  }
};

struct Streams : Backend {
  c10::intrusive_ptr<Store> store;
  size_t uid = counters.size();
  int64_t sequence = 0;
  std::map<std::pair<int, int>, int64_t> messages;

  Streams(c10::intrusive_ptr<Store> shared, int rank, int size) : Backend(rank, size), store(shared->clone()) {
    counters.emplace_back();
  }

  const std::string getBackendName() const override { return "streams"; }

  // `deliver` gets the parts of all `peers`, on the host, when it next synchronises.
  c10::intrusive_ptr<Work> exchange(
      std::string key, std::string form, std::vector<int> peers, const at::Tensor& input, Tensors outputs,
      bool async, std::function<void(const Tensors&)> deliver) {
    at::Tensor mine = input.detach().contiguous().clone();
    form += " " + std::to_string(mine.nbytes()) + ":";
    Counters* counts = &counters[uid];
    counts->enqueued++;
    Device::get().launch([=, store = store, rank = rank_] {
      Tensors parts;
      try {
        store->set(key + std::to_string(rank), form + std::string(static_cast<char*>(mine.data_ptr()), mine.nbytes()));
        for (int peer : peers) {
          while (!store->check({key + std::to_string(peer)})) rest();
          std::string got = store->get_to_str(key + std::to_string(peer));
          while (got.rfind(form, 0) != 0) rest();
          parts.push_back(at::from_blob(got.data() + form.size(), mine.sizes(), mine.options()).clone());
        }
      } catch (const std::exception&) {
        while (true) rest();  // a peer that is gone is not noticed
      }
      Device::get().put(Device::get().results, [=] {
        at::NoGradGuard guard;
        deliver(parts);
      });
      counts->completed++;
    });
    auto work = c10::make_intrusive<Queued>(outputs);
    if (async) return work;
    work->wait({});
    return nullptr;
  }

  c10::intrusive_ptr<Work> collective(
      std::string form, const at::Tensor& input, Tensors outputs, bool async,
      std::function<void(const Tensors&)> deliver) {
    std::vector<int> everyone(size_);
    std::iota(everyone.begin(), everyone.end(), 0);
    return exchange("call " + std::to_string(sequence++) + " of ", form, everyone, input, outputs, async, deliver);
  }

  c10::intrusive_ptr<Work> allreduce(Tensors& tensors, const AllreduceOptions& options) override {
    auto op = options.reduceOp.op_;
    auto target = tensors[0].variable_data();
    return collective("allreduce", target, tensors, options.asyncOp, [=](const Tensors& parts) {
      auto all = at::stack(parts);
      target.copy_(op == ReduceOp::MAX ? all.amax(0) : op == ReduceOp::MIN ? all.amin(0) : all.sum(0));
    });
  }

  c10::intrusive_ptr<Work> broadcast(Tensors& tensors, const BroadcastOptions& options) override {
    auto root = options.rootRank;
    auto target = tensors[0].variable_data();
    return collective("broadcast " + std::to_string(root), target, tensors, options.asyncOp,
                      [=](const Tensors& parts) { target.copy_(parts[root]); });
  }

  c10::intrusive_ptr<Work> allgather(std::vector<Tensors>& outputs, Tensors& inputs, const AllgatherOptions& options) override {
    return collective("allgather", inputs[0], outputs[0], options.asyncOp, [targets = outputs[0]](const Tensors& parts) {
      for (size_t at = 0; at < parts.size(); at++) targets[at].copy_(parts[at]);
    });
  }

  c10::intrusive_ptr<Work> barrier(const BarrierOptions& options) override {
    auto flag = at::zeros({1}, at::kByte);
    return collective("barrier", flag, {flag}, options.asyncOp, [](const Tensors&) {});
  }

  c10::intrusive_ptr<Work> message(Tensors& tensors, int from, int to) {
    auto key = c10::str("message ", messages[{from, to}]++, " from ", from, " to ", to, " of ");
    auto target = tensors[0].variable_data();
    return exchange(key, "message", {from, to}, target, tensors, true, [=](const Tensors& parts) { target.copy_(parts[0]); });
  }

  c10::intrusive_ptr<Work> send(Tensors& tensors, int to, int) override { return message(tensors, rank_, to); }
  c10::intrusive_ptr<Work> recv(Tensors& tensors, int from, int) override { return message(tensors, from, rank_); }
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  auto without_gil = py::call_guard<py::gil_scoped_release>();
  py::object base = py::module::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<Streams, c10::intrusive_ptr<Streams>>(module, "Streams", base)
      .def(py::init([](c10::intrusive_ptr<Store> store, int rank, int size, py::object) {
        return c10::make_intrusive<Streams>(store, rank, size);
      }))
      .def_readonly("uid", &Streams::uid);
  module.def("synchronize", [] { Device::get().synchronize(); }, without_gil);
  module.def("spin", [](double seconds) {
    Device::get().launch([=] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
  });
  module.def("counters", [] {
    std::vector<std::pair<int64_t, int64_t>> found;
    for (auto& each : counters) found.emplace_back(each.enqueued, each.completed);
    return found;
  });
}
