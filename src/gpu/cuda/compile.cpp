#include "gpu/compile.h"

#include <algorithm>
#include <deque>
#include <future>
#include <thread>
#include <vector>

#include "gpu/cuda/nvrtc.h"
#include "gpu/embedded_sources.h"
#include "gpu/kernel_source.h"

namespace sparsetile::gpu {
namespace {

/// Each compile takes some hundreds of megabytes.
constexpr unsigned kMaxParallelCompiles = 8;

std::vector<std::string> compiler_options(const Target& target) {
  std::vector<std::string> options{
      fmt::format("--gpu-architecture={}", compiler_name(target)),
      "--std=c++20",
      "--device-as-default-execution-space",  // For constexpr functions shared with the host.
      "--generate-line-info",                 // For sanitizers and profilers; the code is the same.
      "--ptxas-options=--verbose",
  };
  // From 12.9 on NVRTC has a cache of its own, whose hits lack the assembler's report.
  if (const CudaVersion version = nvrtc().version; version.major > 12 || version.minor >= 9) {
    options.emplace_back("--no-cache");
  }
  return options;
}

/// Adds the embedded files that `text` includes, directly or not, whatever #if they stand under.
void add_includes(std::string_view text, std::vector<EmbeddedSource>& headers) {
  constexpr std::string_view kDirective = "#include \"";
  for (auto at = text.find(kDirective); at != std::string_view::npos; at = text.find(kDirective)) {
    text.remove_prefix(at + kDirective.size());
    const std::string_view path = text.substr(0, text.find('"'));
    const auto has_path = [&](const EmbeddedSource& header) { return header.path == path; };
    const std::span<const EmbeddedSource> all = embedded_sources();
    const auto found = std::find_if(all.begin(), all.end(), has_path);
    if (found != all.end() && std::none_of(headers.begin(), headers.end(), has_path)) {
      headers.push_back(*found);
      add_includes(found->text, headers);
    }
  }
}

std::string cache_key(const KernelSpec& spec, const std::string& source,
                      std::span<const EmbeddedSource> headers,
                      const std::vector<std::string>& options) {
  const std::string version = to_string(nvrtc().version);
  std::vector<std::string_view> parts{version, source};
  parts.insert(parts.end(), options.begin(), options.end());
  for (const EmbeddedSource& header : headers) {
    parts.insert(parts.end(), {header.path, header.text});
  }
  return fmt::format("{}-{}", spec.name, digest(parts));
}

/// One translation unit inside NVRTC, which sees only the headers that the cache key covers.
class Program {
 public:
  Program(const std::string& name, const std::string& source,
          std::span<const EmbeddedSource> headers) {
    std::vector<const char*> texts;
    std::vector<const char*> paths;
    for (const EmbeddedSource& header : headers) {
      texts.push_back(header.text);
      paths.push_back(header.path);
    }
    call(api_.create, &handle_, source.c_str(), name.c_str(), static_cast<int>(texts.size()),
         texts.data(), paths.data());
  }
  ~Program() { api_.destroy.status(&handle_); }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  /// NVRTC's status: 0 for success.
  int compile(const std::vector<std::string>& options) {
    std::vector<const char*> texts(options.size());
    std::transform(options.begin(), options.end(), texts.begin(),
                   [](const std::string& option) { return option.c_str(); });
    return api_.compile.status(handle_, static_cast<int>(texts.size()), texts.data());
  }

  std::string cubin() const { return read(api_.cubin_size, api_.cubin); }

  std::string log() const {
    std::string text = read(api_.log_size, api_.log);
    std::erase(text, '\0');
    return text;
  }

 private:
  template <class Function, class... Args>
  static void call(const Function& function, Args... args) {
    if (const int status = function.status(args...); status != 0) {
      fail<DeviceError>("cuda", "{} failed with status {}", function.name(), status);
    }
  }

  std::string read(const Symbol<void*, std::size_t*>& size_of,
                   const Symbol<void*, char*>& copy) const {
    std::size_t size = 0;
    call(size_of, handle_, &size);
    std::string bytes(size, '\0');
    call(copy, handle_, bytes.data());
    return bytes;
  }

  const Nvrtc& api_ = nvrtc();
  Nvrtc::Program handle_ = nullptr;
};

}  // namespace

void require_compiler(const Target& target) {
  const Nvrtc& api = nvrtc();
  int count = 0;
  api.architecture_count.status(&count);
  std::vector<int> known(count);
  api.architectures.status(known.data());
  const bool lacks_fp8_mma = api.version.major == 12 && api.version.minor < 4;
  const bool uses_fp8_mma = target.planned >= kAda && target.planned != kHopper;
  if (std::ranges::count(known, target.card) == 0 || (uses_fp8_mma && lacks_fp8_mma)) {
    fail<DeviceError>("cuda",
                      "NVRTC {} ({}) cannot compile for {}; install a newer one, or name it with "
                      "SPARSETILE_NVRTC",
                      to_string(api.version), api.path.string(), compiler_name(target));
  }
}

CompiledKernel compile(const KernelSpec& spec, const Target& target) {
  require_compiler(target);
  const std::string source = kernel_source(spec, target.planned);
  std::vector<EmbeddedSource> headers;
  add_includes(source, headers);
  const std::vector<std::string> options = compiler_options(target);
  const std::string key = cache_key(spec, source, headers, options);
  const DiskCache cache(cache_folder());
  if (std::optional<KernelImage> cached = cache.load(key)) {
    return {.image = std::move(*cached), .was_cached = true, .store_error = {}};
  }

  Program program(spec.name + ".cu", source, headers);
  if (const int status = program.compile(options); status != 0) {
    fail<DeviceError>("cuda", "NVRTC {} could not compile {} for {} (status {}):\n{}",
                      to_string(nvrtc().version), spec.function, compiler_name(target), status,
                      program.log());
  }
  KernelImage image{.cubin = program.cubin(), .log = program.log()};
  const std::error_code store_error = cache.store(key, image);
  return {.image = std::move(image), .was_cached = false, .store_error = store_error};
}

void compile_all(std::span<const KernelSpec> specs, const Target& target,
                 const std::function<void(const KernelSpec&, const CompiledKernel&)>& visit) {
  const unsigned window = std::clamp(std::thread::hardware_concurrency(), 1U, kMaxParallelCompiles);
  std::deque<std::future<CompiledKernel>> running;
  auto next = specs.begin();
  for (const KernelSpec& spec : specs) {
    for (; next != specs.end() && running.size() < window; ++next) {
      running.push_back(std::async(std::launch::async, compile, std::cref(*next), target));
    }
    visit(spec, running.front().get());
    running.pop_front();
  }
}

}  // namespace sparsetile::gpu
