// The Python module: the structs of common/backend.h, and the backends that this machine can run.
// It includes no torch header, so one build serves every torch version.
#include <pybind11/pybind11.h>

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

// Local to the module, so that a second build, such as the tests' emulator, can be loaded too.
template <class Struct, class... Fields>
py::class_<Struct> bind_struct(py::module_& module, const char* name, Fields Struct::*...) {
  return py::class_<Struct>(module, name, py::module_local()).def(py::init<Fields...>());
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
  py::enum_<Profile>(module, "Profile", py::module_local())
      .value("rbf", Profile::rbf)
      .value("imq_half", Profile::imq_half)
      .value("imq", Profile::imq)
      .value("matern52", Profile::matern52);
  py::enum_<Metric>(module, "Metric", py::module_local())
      .value("identity", Metric::identity)
      .value("diagonal", Metric::diagonal)
      .value("dense", Metric::dense);
  py::enum_<Side>(module, "Side", py::module_local())
      .value("owners", Side::owners)
      .value("sources", Side::sources);
  py::enum_<Consumer>(module, "Consumer", py::module_local())
      .value("row_sums", Consumer::row_sums)
      .value("matvec", Consumer::matvec)
      .value("gram", Consumer::gram)
      .value("terms", Consumer::terms)
      .value("sign_forms", Consumer::sign_forms)
      .value("count_forms", Consumer::count_forms)
      .value("witness", Consumer::witness)
      .value("pullback", Consumer::pullback)
      .value("thinning", Consumer::thinning);

  bind_struct(module, "Points", &Points::n, &Points::x, &Points::score, &Points::diagonal,
              &Points::workspace)
      .def_readonly("n", &Points::n)
      .def_readwrite("workspace", &Points::workspace);
  bind_struct(module, "Problem", &Problem::batch, &Problem::d, &Problem::is_double,
              &Problem::with_features, &Problem::profile, &Problem::beta, &Problem::gain,
              &Problem::stretch, &Problem::bandwidth, &Problem::centre, &Problem::metric,
              &Problem::precision, &Problem::whitener, &Problem::owners, &Problem::sources)
      .def_readwrite("owners", &Problem::owners)
      .def_readwrite("sources", &Problem::sources);
  bind_struct(module, "Range", &Range::begin, &Range::end);
  bind_struct(module, "PullOptions", &PullOptions::dense, &PullOptions::off_diagonal,
              &PullOptions::owner_gradient, &PullOptions::source_gradient);
  bind_struct(module, "Job", &Job::consumer, &Job::triangle, &Job::lags, &Job::pull, &Job::owners,
              &Job::sources, &Job::columns, &Job::stride, &Job::operand, &Job::out, &Job::scratch)
      .def_readwrite("scratch", &Job::scratch);
  bind_struct(module, "RbmJob", &RbmJob::batch, &RbmJob::n, &RbmJob::d, &RbmJob::hidden,
              &RbmJob::is_double, &RbmJob::coupling, &RbmJob::x, &RbmJob::x_step, &RbmJob::weight,
              &RbmJob::visible_bias, &RbmJob::hidden_bias, &RbmJob::out, &RbmJob::out_step,
              &RbmJob::scratch)
      .def_readwrite("scratch", &RbmJob::scratch);
  bind_struct(module, "DistanceJob", &DistanceJob::batch, &DistanceJob::n, &DistanceJob::d,
              &DistanceJob::is_double, &DistanceJob::columns, &DistanceJob::out);
  bind_struct(module, "Context", &Context::threads, &Context::device, &Context::stream)
      .def_readonly("threads", &Context::threads);

  py::class_<Backend> backend(module, "Backend", py::module_local());
  backend.def_readonly("name", &Backend::name);
  backend.def_readonly("sides_share_workspace", &Backend::sides_share_workspace);
  bind_call(backend, "workspace_bytes", &Backend::workspace_bytes);
  bind_call(backend, "prepare", &Backend::prepare);
  bind_call(backend, "scratch_bytes", &Backend::scratch_bytes);
  bind_call(backend, "run", &Backend::run);
  bind_call(backend, "rbm_scratch_bytes", &Backend::rbm_scratch_bytes);
  bind_call(backend, "rbm_score", &Backend::rbm_score);
  bind_call(backend, "distances", &Backend::distances);

  module.def("cpu_backends", cpu_backends);
  module.def("prefer_huge_pages", prefer_huge_pages);
  module.def("cuda_backend", cuda_backend);
  module.attr("OWNER_ALIGNMENT") = kOwnerAlignment;
  module.attr("SOURCE_ALIGNMENT") = kSourceAlignment;
  module.attr("DISTANCE_PADDING") = kDistancePadding;
  module.attr("COMPILER") = __VERSION__;
  module.attr("OPENMP") = bool(STEIN_WITH_OPENMP);
  module.attr("CUDA_BUILD") = STEIN_CUDA_BUILD;
}

}  // namespace
}  // namespace stein

PYBIND11_MODULE(_stein_ext_native, module) { stein::bind(module); }
