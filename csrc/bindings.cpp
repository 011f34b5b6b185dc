// The Python module: the structs of common/backend.h, and the backends that this machine can run.
// It includes no torch header, so one build serves every torch version.
#include <pybind11/pybind11.h>

#include <memory>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "build_info.h"
#include "common/backend.h"

namespace py = pybind11;

namespace stein {

#define STEIN_DECLARE(target) \
  namespace target {          \
  const Backend& backend();   \
  }
STEIN_DECLARE(portable)
STEIN_DECLARE(avx2)
STEIN_DECLARE(avx512)
STEIN_DECLARE(cuda)

namespace {

py::object wrap(const Backend& backend) {
  return py::cast(&backend, py::return_value_policy::reference);
}

// The fastest first.
py::list cpu_backends() {
  py::list backends;
#if STEIN_WITH_X86
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    backends.append(wrap(avx512::backend()));
  }
  if (avx2) backends.append(wrap(avx2::backend()));
#endif
#if STEIN_WITH_CPU
  backends.append(wrap(portable::backend()));
#endif
  return backends;
}

py::object cuda_backend() {
#if STEIN_WITH_CUDA
  return wrap(cuda::backend());
#else
  return py::none();
#endif
}

// Page faults on a large fresh buffer can cost as much as filling it. This is only advice.
void prefer_huge_pages([[maybe_unused]] Address address, [[maybe_unused]] Index bytes) {
#ifdef __linux__
  constexpr Address kHugePage = 2 << 20;
  const Address begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const Address end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class Value>
Value checked(Value value) {
  return value;
}

// Python can make an enum of any number, and the kernels could not raise.
Profile checked(Profile profile) {
#define STEIN_ACCEPT(name, ...) \
  if (profile == Profile::name) return profile;
  STEIN_PROFILES(STEIN_ACCEPT)
#undef STEIN_ACCEPT
  throw py::value_error("unknown profile");
}

template <class Struct, class Value, class Keyword>
struct Field {
  Value Struct::* member;
  Keyword keyword;
};

template <class Struct, class Value, class Keyword>
Field(Value Struct::*, Keyword) -> Field<Struct, Value, Keyword>;

// A field of the struct S. An optional one is zero unless it is given.
#define REQUIRED(name) \
  Field { &S::name, py::arg(#name) }
#define OPTIONAL(name)                              \
  Field {                                           \
    &S::name, py::arg(#name) = decltype(S::name) {} \
  }

// A struct that Python fills by keyword, or in order where it has no time for that. It is local to
// the module, so that a second build, such as the tests' emulator, can be loaded too.
template <class Struct, class... Values, class... Keywords>
void bind_struct(py::module_& module, const char* name, Field<Struct, Values, Keywords>... fields) {
  const auto fill = [members = std::tuple(fields.member...)](Values... values) {
    Struct result{};
    std::apply([&](auto... member) { ((result.*member = checked(values)), ...); }, members);
    return result;
  };
  py::class_<Struct> type(module, name, py::module_local());
  type.def(py::init(fill), fields.keyword...);
  (type.def_property(
       fields.keyword.name,
       [member = fields.member](Struct& self) -> Values& { return self.*member; },
       [member = fields.member](Struct& self, Values value) { self.*member = checked(value); }),
   ...);
}

void bind_structs(py::module_& module) {
  py::class_<Range>(module, "Range", py::module_local()).def(py::init<Index, Index>());
  {
    using S = Points;
    bind_struct(module, "Points", REQUIRED(n), REQUIRED(x), REQUIRED(score), REQUIRED(diagonal),
                OPTIONAL(workspace));
  }
  {
    using S = Problem;
    bind_struct(module, "Problem", REQUIRED(batch), REQUIRED(d), REQUIRED(is_double),
                REQUIRED(with_features), OPTIONAL(any_profile), OPTIONAL(is_base),
                REQUIRED(profile), REQUIRED(beta), REQUIRED(gain), REQUIRED(stretch),
                REQUIRED(bandwidth), REQUIRED(centre), REQUIRED(metric), REQUIRED(precision),
                REQUIRED(whitener), REQUIRED(owners), REQUIRED(sources));
  }
  {
    using S = PullOptions;
    bind_struct(module, "PullOptions", REQUIRED(dense), REQUIRED(off_diagonal),
                REQUIRED(owner_gradient), REQUIRED(source_gradient));
  }
  {
    using S = Blocks;
    bind_struct(module, "Blocks", REQUIRED(count), REQUIRED(ends), REQUIRED(owners),
                REQUIRED(sources));
  }
  {
    using S = Job;
    bind_struct(module, "Job", REQUIRED(consumer), OPTIONAL(triangle), OPTIONAL(lags),
                OPTIONAL(pull), REQUIRED(owners), REQUIRED(sources), REQUIRED(columns),
                REQUIRED(stride), REQUIRED(operand), REQUIRED(out), OPTIONAL(scratch),
                OPTIONAL(factor), OPTIONAL(blocks));
  }
  {
    using S = RbmJob;
    bind_struct(module, "RbmJob", REQUIRED(batch), REQUIRED(n), REQUIRED(d), REQUIRED(hidden),
                REQUIRED(is_double), REQUIRED(coupling), REQUIRED(x), REQUIRED(x_step),
                REQUIRED(weight), REQUIRED(visible_bias), REQUIRED(hidden_bias), REQUIRED(out),
                REQUIRED(out_step), OPTIONAL(scratch));
  }
  {
    using S = FourierJob;
    bind_struct(module, "FourierJob", REQUIRED(n), REQUIRED(d), REQUIRED(columns), REQUIRED(count),
                REQUIRED(is_double), REQUIRED(x), REQUIRED(values), REQUIRED(frequencies),
                REQUIRED(out), REQUIRED(scratch));
  }
  {
    using S = DistanceJob;
    bind_struct(module, "DistanceJob", REQUIRED(batch), REQUIRED(n), REQUIRED(d),
                REQUIRED(is_double), REQUIRED(columns), REQUIRED(out));
  }
  {
    using S = SiftJob;
    bind_struct(module, "SiftJob", REQUIRED(count), REQUIRED(is_double), REQUIRED(low),
                REQUIRED(high), REQUIRED(values), REQUIRED(places), REQUIRED(below));
  }
  {
    using S = Strided;
    bind_struct(module, "Strided", REQUIRED(data), REQUIRED(item_step), REQUIRED(row_step),
                REQUIRED(column_step));
  }
  {
    using S = ProductJob;
    bind_struct(module, "ProductJob", REQUIRED(batch), REQUIRED(n), REQUIRED(depth), REQUIRED(m),
                REQUIRED(a), REQUIRED(b), REQUIRED(out));
  }
  {
    using S = CompactJob;
    bind_struct(module, "CompactJob", REQUIRED(goal), REQUIRED(statistic), REQUIRED(n), REQUIRED(d),
                REQUIRED(is_double), REQUIRED(profile), REQUIRED(beta), REQUIRED(gain),
                REQUIRED(length), REQUIRED(upstream), REQUIRED(x), REQUIRED(score), REQUIRED(out),
                OPTIONAL(scratch), OPTIONAL(batch), OPTIONAL(bandwidths), OPTIONAL(upstreams),
                OPTIONAL(at), OPTIONAL(m), OPTIONAL(weights), OPTIONAL(value), OPTIONAL(metric),
                OPTIONAL(precision), OPTIONAL(whitener), OPTIONAL(at_score), OPTIONAL(operand),
                OPTIONAL(columns));
  }
  {
    using S = Context;
    bind_struct(module, "Context", REQUIRED(threads), OPTIONAL(parallel), OPTIONAL(thread_number),
                OPTIONAL(device), OPTIONAL(stream));
  }
}

constexpr Index kAlignment = 64;

Address aligned(Address address) { return (address + kAlignment - 1) / kAlignment * kAlignment; }

// A small CPU job from start to finish, in memory of its own: Python would take longer over the
// steps than the kernels do.
void run_at_once(const Backend& backend, Problem problem, Job job, const Context& context) {
  const bool is_square = problem.owners.x == problem.sources.x &&
                         problem.owners.score == problem.sources.score &&
                         problem.owners.n == problem.sources.n;
  Address* const parts[] = {&problem.centre, &problem.owners.workspace, &problem.sources.workspace,
                            &job.scratch};
  const Index sizes[] = {problem.batch * problem.d * Index(sizeof(double)),
                         backend.workspace_bytes(problem, Side::owners),
                         is_square ? 0 : backend.workspace_bytes(problem, Side::sources),
                         backend.scratch_bytes(problem, job, context)};
  Index bytes = 0;
  for (Index size : sizes) bytes += size + kAlignment;
  const std::unique_ptr<char[]> memory(new char[bytes]);
  Address next = reinterpret_cast<Address>(memory.get());
  for (int i = 0; i < 4; ++i) {
    *parts[i] = aligned(next);
    next = *parts[i] + sizes[i];
  }
  if (is_square) problem.sources.workspace = problem.owners.workspace;
  backend.prepare(problem, Side::owners, {0, problem.owners.n}, context);
  if (!is_square) backend.prepare(problem, Side::sources, {0, problem.sources.n}, context);
  backend.run(problem, job, context);
}

// Likewise. Returns whether it is done, and not declined.
bool compact_at_once(const Backend& backend, CompactJob job, const Context& context) {
  const std::unique_ptr<char[]> memory(new char[backend.compact_bytes(job, context) + kAlignment]);
  job.scratch = aligned(reinterpret_cast<Address>(memory.get()));
  Index step = 0;
  do step = backend.compact(job, step, context);
  while (step > 0);
  return step == kDone;
}

template <class Result, class... Arguments>
void bind_call(py::class_<Backend>& type, const char* name,
               Result (*Backend::*call)(Arguments...)) {
  type.def(
      name,
      [call](const Backend& backend, Arguments... arguments) {
        if (!(backend.*call)) throw py::value_error("this backend has no such kernel");
        return (backend.*call)(arguments...);
      },
      py::call_guard<py::gil_scoped_release>());
}

void bind(py::module_& module) {
  py::enum_<Profile> profiles(module, "Profile", py::module_local());
#define STEIN_BIND(name, ...) profiles.value(#name, Profile::name);
  STEIN_PROFILES(STEIN_BIND)
#undef STEIN_BIND
  py::enum_<Metric>(module, "Metric", py::module_local())
      .value("identity", Metric::identity)
      .value("diagonal", Metric::diagonal)
      .value("dense", Metric::dense);
  py::enum_<Goal>(module, "Goal", py::module_local())
      .value("value", Goal::value)
      .value("gradient", Goal::gradient)
      .value("witness", Goal::witness)
      .value("distances", Goal::distances)
      .value("scores", Goal::scores)
      .value("gram", Goal::gram)
      .value("matvec", Goal::matvec);
  py::enum_<Statistic>(module, "Statistic", py::module_local())
      .value("u", Statistic::u)
      .value("v", Statistic::v)
      .value("root", Statistic::root);
  py::enum_<Side>(module, "Side", py::module_local())
      .value("owners", Side::owners)
      .value("sources", Side::sources);
  py::enum_<Consumer>(module, "Consumer", py::module_local())
      .value("row_sums", Consumer::row_sums)
      .value("block_sums", Consumer::block_sums)
      .value("matvec", Consumer::matvec)
      .value("gram", Consumer::gram)
      .value("terms", Consumer::terms)
      .value("sign_forms", Consumer::sign_forms)
      .value("count_forms", Consumer::count_forms)
      .value("witness", Consumer::witness)
      .value("pullback", Consumer::pullback)
      .value("thinning", Consumer::thinning);

  bind_structs(module);

  py::class_<Backend> backend(module, "Backend", py::module_local());
  backend.def_readonly("name", &Backend::name);
  backend.def_readonly("sides_share_workspace", &Backend::sides_share_workspace);
  bind_call(backend, "workspace_bytes", &Backend::workspace_bytes);
  bind_call(backend, "prepare", &Backend::prepare);
  bind_call(backend, "scratch_bytes", &Backend::scratch_bytes);
  bind_call(backend, "run", &Backend::run);
  backend.def("run_at_once", run_at_once, py::call_guard<py::gil_scoped_release>());
  bind_call(backend, "rbm_scratch_bytes", &Backend::rbm_scratch_bytes);
  bind_call(backend, "rbm_score", &Backend::rbm_score);
  bind_call(backend, "fourier_sums", &Backend::fourier_sums);
  bind_call(backend, "distances", &Backend::distances);
  bind_call(backend, "sift", &Backend::sift);
  bind_call(backend, "product", &Backend::product);
  bind_call(backend, "compact_bytes", &Backend::compact_bytes);
  bind_call(backend, "compact", &Backend::compact);
  backend.def("compact_at_once", compact_at_once, py::call_guard<py::gil_scoped_release>());

  module.def("cpu_backends", cpu_backends);
  module.def("prefer_huge_pages", prefer_huge_pages);
  module.def("cuda_backend", cuda_backend);
  module.attr("OWNER_ALIGNMENT") = kOwnerAlignment;
  module.attr("COMPACT_STEPS") = kCompactSteps;
  module.attr("FEW_ROWS") = kFewRows;
  module.attr("MOST_WIDE_POINTS") = kMostWidePoints;
  module.attr("DONE") = kDone;
  module.attr("DECLINED") = kDeclined;
  module.attr("WORD_ROWS") = kWordRows;
  module.attr("SOURCE_ALIGNMENT") = kSourceAlignment;
  module.attr("DISTANCE_PADDING") = kDistancePadding;
  module.attr("FOURIER_ROWS") = kFourierRows;
  module.attr("FREQUENCY_ALIGNMENT") = kFrequencyAlignment;
  module.attr("COMPILER") = __VERSION__;
  module.attr("CUDA_BUILD") = STEIN_CUDA_BUILD;
}

}  // namespace
}  // namespace stein

PYBIND11_MODULE(_stein_ext_native, module) { stein::bind(module); }
