#include "moe/transports/mpi_library.h"

#include <string_view>

namespace sparsetile::moe {
namespace {

/// MPICH's longest text, and longer than Open MPI's.
using MpiText = std::array<char, 8192>;

// What MPICH's ABI fixes.
constexpr Mpi::Handle kMpichByte = 0x4C00010D;
constexpr Mpi::Handle kMpichErrorsReturn = 0x54000001;
constexpr int kMpichAnySource = -2;

/// Loads nothing: only the MPI that made a communicator knows it.
void* find_mpi() {
  if (dlsym(RTLD_DEFAULT, "MPI_Initialized") != nullptr) return RTLD_DEFAULT;
  for (const char* file :
       {"libmpi.so.40", "libmpi.so.12", "libmpich.so.12", "libmpi_abi.so.1", "libmpi.so"}) {
    if (void* library = dlopen(file, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD)) return library;
  }
  fail<Unsupported>("mpi_communicator", "this process has loaded no shared MPI library");
}

Mpi open_mpi_library() {
  Mpi opened{find_mpi()};
  opened.byte_type = reinterpret_cast<Mpi::Handle>(dlsym(opened.library, "ompi_mpi_byte"));
  opened.errors_return =
      reinterpret_cast<Mpi::Handle>(dlsym(opened.library, "ompi_mpi_errors_return"));
  opened.is_open_mpi = opened.byte_type != 0 && opened.errors_return != 0;

  MpiText text{};
  int length = 0;
  if (opened.version.exists()) opened.version.status(text.data(), &length);
  const std::string_view name = text.data();
  const auto is = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  // MPI 5's standard ABI has other constants, whoever implements it.
  int major = -1;
  int minor = -1;
  const Mpi::Call<int*, int*> standard_abi(opened.library, "MPI_Abi_get_version");
  if (standard_abi.exists()) standard_abi.status(&major, &minor);
  if (major >= 0 || !(opened.is_open_mpi || is("MPICH") || is("MVAPICH") || is("Intel(R) MPI"))) {
    fail<Unsupported>("mpi_communicator",
                      "the MPI library is '{}', expected the ABI of Open MPI or of MPICH",
                      name.substr(0, name.find('\n')));
  }
  if (!opened.is_open_mpi) {
    opened.byte_type = kMpichByte;
    opened.errors_return = kMpichErrorsReturn;
    opened.any_source = kMpichAnySource;
  }
  return opened;
}

}  // namespace

bool Mpi::is_running() const {
  int begun = 0;
  int ended = 0;
  return initialized.status(&begun) == 0 && finalized.status(&ended) == 0 && begun != 0 &&
         ended == 0;
}

Mpi::Handle Mpi::communicator(int handle) const {
  // MPI itself would end the process for a handle that names no communicator.
  Handle found = static_cast<std::uint32_t>(handle);
  bool is_valid = (found >> 26 & 0xF) == 1 && found >> 30 != 0;
  if (is_open_mpi) {
    found = reinterpret_cast<Handle (*)(int)>(dlsym(library, "MPI_Comm_f2c"))(handle);
    is_valid =
        found != 0 && found != reinterpret_cast<Handle>(dlsym(library, "ompi_mpi_comm_null"));
  }
  if (!is_valid) {
    fail("mpi_communicator", "handle is {}, expected the Fortran handle of a communicator", handle);
  }
  return found;
}

void Mpi::require(int status, int peer) const {
  if (status == 0) return;
  MpiText text{};
  int length = 0;
  describe.status(status, text.data(), &length);
  if (peer < 0) fail<Error>("mpi", "{}", text.data());
  fail<Error>("mpi", "the exchange with rank {} failed: {}", peer, text.data());
}

const Mpi& mpi() {
  static const Mpi opened = open_mpi_library();
  return opened;
}

}  // namespace sparsetile::moe
