#include "commands.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "bench/measure.h"
#include "core/errors.h"
#include "core/tensor.h"
#include "io/file.h"
#include "sparsetile/runtime.h"

namespace sparsetile::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kMainCase = "prefill-main";
constexpr const char* kTableRow = "{:<19} {:>11} {:>7} {:>7}  {:<31} {:<6} {}\n";

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const std::vector<Case>& family :
       {prefill_cases(), decode_cases(), selection_cases(), attention_cases(), mask_cases(),
        reduce_rows_cases(), moe_cases(), paged_cases()}) {
    cases.insert(cases.end(), family.begin(), family.end());
  }
  return cases;
}

std::vector<Case> select_cases(const std::vector<std::string>& names) {
  std::vector<Case> cases = all_cases();
  if (names.empty()) return cases;
  std::vector<Case> selected;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(cases, name, &Case::name);
    if (found == cases.end()) {
      fail("bench", "there is no case '{}', expected one of {}", name, case_names());
    }
    selected.push_back(*found);
  }
  return selected;
}

std::string format_time(double seconds) {
  return seconds < 0.1 ? fmt::format("{:.1f} us", seconds * 1e6)
                       : fmt::format("{:.1f} ms", seconds * 1e3);
}

std::string format_tflops(double tflops) {
  return fmt::format("{:.{}f}", tflops, tflops < 10 ? 3 : 1);
}

std::string format_limit(const Measurement& result) {
  if (!result.limit) return "unknown";
  return fmt::format("{:.0f}% of {} {}", 100 * result.share_of_limit(),
                     format_time(result.limit->seconds), result.limit->bound);
}

void print_row(const Measurement& result) {
  fmt::print(fmt::runtime(kTableRow), result.name, format_time(result.seconds),
             format_tflops(result.tflops()), fmt::format("{:.1f}", result.gigabytes_per_second()),
             format_limit(result), result.check.failure.empty() ? "ok" : "WRONG", result.shape);
  std::fflush(stdout);
}

Json to_json(const Measurement& result) {
  const auto& limit = result.limit;
  return {{"name", result.name},
          {"shape", result.shape},
          {"time_us", result.seconds * 1e6},
          {"runs", result.runs},
          {"flops", result.work.flops},
          {"bytes", result.work.bytes},
          {"tflops", result.tflops()},
          {"gigabytes_per_second", result.gigabytes_per_second()},
          {"limit_us", limit ? Json(limit->seconds * 1e6) : Json()},
          {"limit_bound", limit ? Json(limit->bound) : Json()},
          {"share_of_limit", limit ? Json(result.share_of_limit()) : Json()},
          {"checked_rows", result.check.rows},
          {"share_of_allowed_error", result.check.worst_share}};
}

void write_json(const std::string& path, const Backend& backend,
                const std::vector<Measurement>& results) {
  Json report = {{"version", version()},
                 {"device", to_string(backend.device)},
                 {"device_name", backend.name},
                 {"kernels", backend.is_gpu() ? Json(backend.path) : Json()},
                 {"cases", Json::array()}};
  for (const Measurement& result : results) report["cases"].push_back(to_json(result));
  const std::string text = report.dump(2) + "\n";
  const std::span<const std::byte> parts[] = {std::as_bytes(std::span(text))};
  io::replace_file(path, parts);
}

}  // namespace

std::string case_names() {
  std::vector<std::string> names;
  for (const Case& bench_case : all_cases()) names.push_back(bench_case.name);
  return fmt::format("{}", fmt::join(names, ", "));
}

void bench(const BenchOptions& options, DeviceChoice device) {
  const std::vector<Case> cases = select_cases(options.cases);
  if (options.json_path) io::check_writable(*options.json_path);
  const Backend backend = choose_backend(device);
  const Bench runner(backend, options.replays);
  print_backend(backend);
  fmt::print("limit: {}\n\n", runner.limit_basis());
  fmt::print(fmt::runtime(kTableRow), "case", "time", "TFLOPS", "GB/s", "share of the limit",
             "check", "shape");
  std::fflush(stdout);

  const Size size = backend.is_gpu() ? Size::kFull : Size::kReduced;
  std::vector<Measurement> results;
  for (const Case& bench_case : cases) {
    print_row(results.emplace_back(runner.measure(bench_case, size, options.overrides)));
  }
  for (const Measurement& result : results) require_correct(result);
  if (options.json_path) write_json(*options.json_path, backend, results);
}

void demo(DeviceChoice device) {
  const Backend backend = choose_backend(device);
  print_backend(backend);
  std::fflush(stdout);
  const Bench runner(backend, std::nullopt);
  const Measurement result = runner.measure(select_cases({kMainCase}).front(), Size::kFull, {});
  require_correct(result);
  fmt::print("sparse MLA prefill: {}\n", result.shape);
  fmt::print("check: {} sampled rows match float64, using {:.0f}% of the allowed error\n",
             result.check.rows, 100 * result.check.worst_share);
  fmt::print("speed: {}, {} useful TFLOPS, {:.1f} GB/s\n", format_time(result.seconds),
             format_tflops(result.tflops()), result.gigabytes_per_second());
  fmt::print("share of the hardware limit: {}\n", format_limit(result));
}

}  // namespace sparsetile::cli
