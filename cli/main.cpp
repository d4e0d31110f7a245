// The flags of every command, and the exit status. No other file includes CLI11.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <new>

#include "attention/problem.h"
#include "commands.h"
#include "core/errors.h"
#include "cpu/threads.h"
#include "mla/problem.h"
#include "sparsetile/runtime.h"

namespace sparsetile::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

constexpr std::int64_t kOne = 1;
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
  RunOptions run;
  SparseMlaFlags sparse_mla;
  AttentionFlags attention;
  SelectTokensFlags select_tokens;
  ReduceRowsFlags reduce_rows;
  std::string architecture;
};

/// These may stand before a command's name too.
void add_device_flags(CLI::App& command, Flags& flags) {
  add_choice<DeviceChoice>(
      command, "--device", flags.device,
      {{"auto", DeviceChoice::kAuto}, {"cpu", DeviceChoice::kCpu}, {"cuda", DeviceChoice::kCuda}},
      "Where to run (default: the GPU if it can, else the CPU)");
  add_number(command, "--threads", flags.threads, 1, cpu::kMaxThreads,
             "CPU threads (default: all)");
}

CLI::App& add_device_command(CLI::App& parent, const std::string& name, const std::string& help,
                             Flags& flags, const std::function<void()>& action) {
  CLI::App& command = *parent.add_subcommand(name, help);
  add_device_flags(command, flags);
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
  add_number(command, "--heads", shape.heads, kOne, mla::kMaxHeads, "Override the query heads");
  add_number(command, "--queries", shape.queries, kOne, kMaxBenchTokens, "Override the queries");
  add_number(command, "--keys", shape.keys, kOne, kMaxBenchTokens, "Override the keys");
  add_number(command, "--picks", shape.picks, kOne, mla::kMaxPicks, "Override the list's length");
  add_dtype(command, shape.dtype, "Override the type");
  command.add_flag("--batch-invariant", shape.batch_invariant, "Run with batch_invariant");
  add_number(command, "--batch", shape.batch, kOne, kMaxBenchTokens,
             "Override a paged case's sequences");
  add_number(command, "--head-dim", shape.head_dim, kOne, attn::kMaxHeadDim,
             "Override attention's head size");
  add_number(command, "--page-size", shape.page_size, kOne, kMaxBenchTokens,
             "Override a paged case's page size");
  command.add_flag("--e4m3", shape.e4m3, "Give a paged case e4m3 pages");
}

/// Adds an operation of `run`, with the flags that all have.
CLI::App& add_operation(CLI::App& run, const std::string& name, const std::string& help,
                        Flags& flags, const std::function<void()>& action) {
  CLI::App& command = add_device_command(run, name, help, flags, action);
  command.add_option("INPUT", flags.run.inputs, "Safetensors files, or NAME=FILE.npy")->required();
  command.add_option("-o,--output", flags.run.output, "The safetensors file to write")
      ->type_name("FILE")
      ->required();
  add_dtype(command, flags.run.dtype, "The type to compute in and save (default: the inputs')");
  return command;
}

void add_sparse_mla(CLI::App& run, Flags& flags) {
  CLI::App& command =
      add_operation(run, "sparse-mla", "q, kv, indices [lengths, sink, q_offset] -> out, lse",
                    flags, [&] { run_sparse_mla(flags.run, flags.sparse_mla, flags.device); });
  SparseMlaOptions& options = flags.sparse_mla.options;
  using Float = std::numeric_limits<float>;
  using Integer = std::numeric_limits<std::int64_t>;
  add_number(command, "--scale", options.scale, Float::lowest(), Float::max(),
             "Multiplies each dot product (default: D ** -0.5)");
  add_number(command, "--value-dim", options.value_dim, kOne, Integer::max(),
             "How many of a key's first numbers are its value (default: 512)");
  command.add_flag("--causal", options.causal, "Hide the rows after each query's position");
  add_number(command, "--q-offset", options.q_offset, Integer::min(), Integer::max(),
             "The first query's position (default: keys - queries)");
  add_number(command, "--kv-stride", options.kv_stride, kOne, Integer::max(),
             "The tokens that one row of kv stands for (default: 1)");
  command.add_flag("--batch-invariant", options.batch_invariant,
                   "Make a row's bits independent of the other rows");
  add_choice<LseConvention>(
      command, "--lse-convention", options.lse_convention,
      {{"standard", LseConvention::kStandard}, {"flash-mla", LseConvention::kFlashMla}},
      "flash-mla leaves the sink out of lse, and gives an empty row +inf");
  command.add_flag("--max-logits", flags.sparse_mla.max_logits,
                   "Also save each row's largest logit");
}

void add_attention(CLI::App& run, Flags& flags) {
  CLI::App& command = add_operation(
      run, "attention",
      "q, k, v [q_starts, kv_starts, block_table, kv_lengths, k_scale, v_scale, q_offset, sink, "
      "documents, blocks] -> out, lse",
      flags, [&] { run_attention(flags.run, flags.attention, flags.device); });
  AttentionOptions& options = flags.attention.options;
  using Float = std::numeric_limits<float>;
  using Integer = std::numeric_limits<std::int64_t>;
  command.add_flag("--causal", options.causal, "Hide the keys after each query's position");
  add_number(command, "--window", options.window, kOne, Integer::max(),
             "Show only this many keys, up to the query's own");
  add_number(command, "--scale", options.scale, Float::lowest(), Float::max(),
             "Multiplies each dot product (default: D ** -0.5)");
  add_number(command, "--softcap", options.softcap, Float::min(), Float::max(),
             "Turn a logit x into X * tanh(x / X)");
  add_number(command, "--q-offset", options.q_offset, Integer::min(), Integer::max(),
             "The first query's position (default: keys - queries)");
  BlockSize& block = flags.attention.block;
  add_number<std::int64_t>(command, "--block-rows", block.rows, 16, 256,
                           "The queries of an entry of blocks (default: 128)");
  add_number<std::int64_t>(command, "--block-columns", block.columns, 16, 256,
                           "The keys of an entry of blocks (default: 128)");
  command.add_flag("--batch-invariant", options.batch_invariant,
                   "Make a row's bits independent of the other rows");
}

void add_select_tokens(CLI::App& run, Flags& flags) {
  CLI::App& command = add_operation(
      run, "select-tokens", "q, k, weights [k_scale, starts, ends, block_table, q_starts] -> picks",
      flags, [&] { run_select_tokens(flags.run, flags.select_tokens, flags.device); });
  constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();
  add_number(command, "--top-k", flags.select_tokens.top_k, kOne, kLargest,
             "How many keys each query picks (default: 2048)");
  add_number(command, "--page-size", flags.select_tokens.page_size, kOne, kLargest,
             "The tokens in a page, for FP8 pages of shape [num_pages, bytes]");
}

void add_reduce_rows(CLI::App& run, Flags& flags) {
  CLI::App& command =
      add_operation(run, "reduce-rows", "rows, sources [weights, bias] -> out", flags,
                    [&] { run_reduce_rows(flags.run, flags.reduce_rows, flags.device); });
  add_number(command, "--max-sms", flags.reduce_rows.max_sms, kOne,
             std::numeric_limits<std::int64_t>::max(),
             "The most multiprocessors to occupy (default: all)");
}

/// Has a missing or unknown subcommand refused with the names of those that exist.
void require_subcommand(CLI::App& parent, const std::string& noun) {
  parent.require_subcommand(0, 1);
  parent.prefix_command();
  // This runs before any subcommand's own callback.
  parent.parse_complete_callback([&parent, noun] {
    const std::vector<std::string> unparsed = parent.remaining();
    if (unparsed.empty() && !parent.get_subcommands().empty()) return;
    std::string names;
    for (const CLI::App* command : parent.get_subcommands({})) {
      names += (names.empty() ? "" : ", ") + command->get_name();
    }
    throw InvalidArgument(fmt::format(
        "{}, expected one of {}",
        unparsed.empty() ? "no " + noun : fmt::format("unknown {} '{}'", noun, unparsed.front()),
        names));
  });
}

int parse_and_run(int argc, char** argv) {
  Flags flags;
  CLI::App app("Kernels for sparse LLM inference", "sparsetile");
  app.set_version_flag("--version", fmt::format("sparsetile {}", version()));
  add_device_flags(app, flags);

  add_device_command(app, "demo", "Run, check and time the main sparse MLA case", flags,
                     [&] { demo(flags.device); });
  CLI::App& run = *app.add_subcommand("run", "Run an operation on tensors from files");
  add_device_flags(run, flags);
  add_sparse_mla(run, flags);
  add_attention(run, flags);
  add_select_tokens(run, flags);
  add_reduce_rows(run, flags);
  require_subcommand(run, "operation");
  add_bench(app, flags);
  app.add_subcommand("info", "Say which back ends work here")->callback(print_info);
  app.add_subcommand("precompile", "Compile the tuned GPU kernels into the cache; needs no GPU")
      ->callback([&] { precompile_kernels(flags.architecture); })
      ->add_option("--arch", flags.architecture,
                   "The card, such as sm_89 (default: this machine's, or else sm_90a)");
  require_subcommand(app, "command");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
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
  // The benchmarks' ranks wait for one another, so each needs a hardware queue of its own.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);  // NOLINT(concurrency-mt-unsafe)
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
