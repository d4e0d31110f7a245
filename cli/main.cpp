// The flags of every command, and the exit status. No other file includes CLI11.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cstdio>
#include <limits>
#include <new>

#include "commands.h"
#include "core/errors.h"
#include "cpu/threads.h"
#include "mla/problem.h"
#include "sparsetile/runtime.h"

namespace sparsetile::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

constexpr std::int64_t kMaxBenchTokens = std::int64_t{1} << 24;
constexpr int kMaxReplays = 100000;

template <class Value>
using Choices = std::vector<std::pair<std::string, Value>>;

template <class Value, class Target>
void add_choice(CLI::App& command, const std::string& flag, Target& target,
                const Choices<Value>& choices, const std::string& help) {
  std::string names;
  for (const auto& choice : choices) names += (names.empty() ? "" : "|") + choice.first;
  const auto store = [=, &target](const std::string& text) {
    const auto found = std::ranges::find(choices, text, &std::pair<std::string, Value>::first);
    if (found == choices.end()) fail(flag, "is '{}', expected {}", text, names);
    target = found->second;
  };
  command.add_option_function<std::string>(flag, store, help)->type_name(names);
}

/// CLI11's own conversion reads 010 as octal and saturates what overflows.
template <class Number, class Target>
void add_number(CLI::App& command, const std::string& flag, Target& target, Number least,
                Number most, const std::string& help) {
  constexpr bool kWhole = std::is_integral_v<Number>;
  const auto store = [=, &target](const std::string& text) {
    Number value{};
    const char* const end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data(), end, value);
    if (parsed.ec != std::errc() || parsed.ptr != end || !(least <= value && value <= most)) {
      fail(flag, "is '{}', expected {} from {} to {}", text, kWhole ? "an integer" : "a number",
           least, most);
    }
    target = value;
  };
  command.add_option_function<std::string>(flag, store, help)->type_name(kWhole ? "N" : "X");
}

void add_dtype(CLI::App& command, std::optional<DType>& target, const std::string& help) {
  add_choice<DType>(
      command, "--dtype", target,
      {{"bfloat16", DType::kBFloat16}, {"float16", DType::kFloat16}, {"float32", DType::kFloat32}},
      help);
}

/// Where the flags land. Only one command is parsed, so the commands share it.
struct Flags {
  DeviceChoice device = DeviceChoice::kAuto;
  std::optional<int> threads;
  BenchOptions bench;
  std::string architecture = "sm_90a";
};

/// Adds a command that runs an operation, with the flags that all such commands have.
CLI::App& add_device_command(CLI::App& parent, const std::string& name, const std::string& help,
                             Flags& flags, const std::function<void()>& action) {
  CLI::App& command = *parent.add_subcommand(name, help);
  add_choice<DeviceChoice>(
      command, "--device", flags.device,
      {{"auto", DeviceChoice::kAuto}, {"cpu", DeviceChoice::kCpu}, {"cuda", DeviceChoice::kCuda}},
      "Where to run (default: the GPU if it can, else the CPU)");
  add_number(command, "--threads", flags.threads, 1, cpu::kMaxThreads,
             "CPU threads (default: all)");
  command.callback([&flags, action] {
    if (flags.threads) set_threads(*flags.threads);
    action();
  });
  return command;
}

void add_bench(CLI::App& app, Flags& flags) {
  BenchOptions& options = flags.bench;
  CLI::App& command = add_device_command(app, "bench", "Time and check the benchmark's cases",
                                         flags, [&] { bench(options, flags.device); });
  command.add_option("CASE", options.cases, "Any of " + case_names() + " (default: all)");
  command
      .add_option_function<std::string>(
          "--json", [&](const std::string& path) { options.json_path = path; },
          "Write the figures to this file too")
      ->type_name("FILE");
  add_number(command, "--replays", options.replays, 1, kMaxReplays,
             "Timed runs (default: 25 on a GPU, up to 5 on the CPU)");

  Overrides& shape = options.overrides;
  constexpr std::int64_t kOne = 1;
  add_number(command, "--heads", shape.heads, kOne, mla::kMaxHeads, "Override the query heads");
  add_number(command, "--queries", shape.queries, kOne, kMaxBenchTokens, "Override the queries");
  add_number(command, "--keys", shape.keys, kOne, kMaxBenchTokens, "Override the keys");
  add_number(command, "--picks", shape.picks, kOne, mla::kMaxPicks, "Override the list's length");
  add_dtype(command, shape.dtype, "Override the type");
  command.add_flag("--batch-invariant", shape.batch_invariant, "Run with batch_invariant");
}

int parse_and_run(int argc, char** argv) {
  Flags flags;
  CLI::App app("Kernels for sparse LLM inference", "sparsetile");
  app.set_version_flag("--version", fmt::format("sparsetile {}", version()));
  app.require_subcommand(0, 1);

  add_device_command(app, "demo", "Run, check and time the main sparse MLA case", flags,
                     [&] { demo(flags.device); });
  add_bench(app, flags);
  app.add_subcommand("info", "Say which back ends work here")->callback(print_info);
  app.add_subcommand("precompile", "Compile the tuned GPU kernels into the cache; needs no GPU")
      ->callback([&] { precompile_kernels(flags.architecture); })
      ->add_option("--arch", flags.architecture, "The architecture (default: sm_90a)");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }
  if (app.get_subcommands().empty()) {
    throw InvalidArgument("no command, expected demo, run, bench, info or precompile; see --help");
  }
  if (std::fflush(stdout) != 0) throw Error("cannot write to standard output");
  return 0;
}

/// Names from files and flags can hold anything, and the message must stay one line.
int report(std::string message, int status) {
  std::ranges::replace_if(
      message, [](unsigned char c) { return std::iscntrl(c) != 0; }, ' ');
  std::fflush(stdout);
  std::fprintf(stderr, "sparsetile: %s\n", message.c_str());
  return status;
}

}  // namespace
}  // namespace sparsetile::cli

int main(int argc, char** argv) {
  using namespace sparsetile;
  try {
    return cli::parse_and_run(argc, argv);
  } catch (const CLI::ParseError& error) {
    return cli::report(error.what(), cli::kBadInput);
  } catch (const InvalidArgument& error) {
    return cli::report(error.what(), cli::kBadInput);
  } catch (const Unsupported& error) {
    return cli::report(error.what(), cli::kBadInput);
  } catch (const std::bad_alloc&) {
    return cli::report("out of memory", cli::kFailed);
  } catch (const std::exception& error) {
    return cli::report(error.what(), cli::kFailed);
  }
}
