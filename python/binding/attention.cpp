// Attention and block masks. A function comes in three parts: among the inputs its tables, ended by
// None; among the scalars its steps; and after all other scalars the numbers that go into those.

#include "attention.h"

#include <string>
#include <vector>

#include "queue.h"

namespace sparsetile::python {
namespace {

class TracedFunction {
 public:
  TracedFunction(Arguments& arguments, std::string_view table_name) {
    while (!arguments.skip_none()) tables_.push_back(arguments.tensor({table_name}));
  }

  void read_steps(Arguments& arguments) {
    if (!arguments.skip_none()) steps_ = arguments.text("steps");
  }

  /// Reads an integer for each `#` in the steps, and a float for each `%`.
  template <class Function>
  std::optional<Function> read_numbers(Arguments& arguments) const {
    if (steps_.empty()) return std::nullopt;
    std::string steps;
    for (const char letter : steps_) {
      if (letter == '#') {
        steps += std::to_string(arguments.integer("a number of the function"));
      } else if (letter == '%') {
        steps += fmt::to_string(arguments.real("a number of the function"));
      } else {
        steps += letter;
      }
    }
    return Function(steps, tables_);
  }

 private:
  std::vector<Tensor> tables_;
  std::string_view steps_;
};

constexpr std::string_view kMaskTable = "a table of the mask function";

MaskShape read_shape(Arguments& arguments) {
  return {arguments.integer("B"),
          arguments.integer("H"),
          arguments.integer("Lq"),
          arguments.integer("Lkv"),
          {arguments.integer("block"), arguments.integer("block")}};
}

QueryOffset read_offset_array(Arguments& arguments) {
  if (arguments.skip_none()) return {};
  return arguments.tensor({"q_offset"});
}

void read_offset_number(Arguments& arguments, QueryOffset& q_offset) {
  if (!arguments.skip_none()) q_offset = arguments.integer("q_offset");
}

TVMFFIAny call_attention(Arguments& arguments) {
  Queue queue(arguments);
  const AttentionCall call = next_attention_call(arguments);
  return queue.run([&](const Context& context) {
    attention(call.q, call.k, call.v, call.result, call.options, context);
  });
}

TVMFFIAny call_block_mask_words(Arguments& arguments) {
  return from_integer(block_mask_words(read_shape(arguments)));
}

TVMFFIAny call_block_mask(Arguments& arguments) {
  Queue queue(arguments);
  arguments.dl_tensor({"like"});
  QueryOffset q_offset = read_offset_array(arguments);
  TracedFunction traced(arguments, kMaskTable);
  const Tensor lists = arguments.tensor({"the mask"});
  read_offset_number(arguments, q_offset);
  traced.read_steps(arguments);
  const MaskShape shape = read_shape(arguments);
  const auto function = traced.read_numbers<MaskFunction>(arguments);
  if (!function) arguments.check().fail("fn is missing, expected a function");
  return queue.run(
      [&](const Context& context) { block_mask(*function, shape, lists, q_offset, context); });
}

TVMFFIAny call_block_mask_from_blocks(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor blocks = arguments.tensor({"blocks"});
  TracedFunction traced(arguments, kMaskTable);
  const Tensor lists = arguments.tensor({"the mask"});
  traced.read_steps(arguments);
  const MaskShape shape = read_shape(arguments);
  const auto function = traced.read_numbers<MaskFunction>(arguments);
  return queue.run([&](const Context& context) {
    block_mask_from_blocks(blocks, shape, lists, function, context);
  });
}

TVMFFIAny call_to_blocks(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor lists = arguments.tensor({"the mask"});
  const Tensor blocks = arguments.tensor({"blocks"});
  const BlockMask mask{read_shape(arguments), lists};
  return queue.run([&](const Context& context) { to_blocks(mask, blocks, context); });
}

/// The arguments (stream, lists, shape...) of a call that returns what it reads.
struct Inspection {
  explicit Inspection(Arguments& arguments) {
    context.stream = reinterpret_cast<void*>(arguments.integer("stream"));
    mask.lists = arguments.tensor({"the mask"});
    mask.shape = read_shape(arguments);
  }

  Context context;
  BlockMask mask;
};

TVMFFIAny call_density(Arguments& arguments) {
  const Inspection inspection(arguments);
  return from_real(density(inspection.mask, inspection.context));
}

TVMFFIAny call_picture(Arguments& arguments) {
  const Inspection inspection(arguments);
  return from_text(to_string(inspection.mask, inspection.context));
}

}  // namespace

AttentionCall next_attention_call(Arguments& arguments) {
  const Tensor q = arguments.tensor({"q"});
  const Tensor k = arguments.tensor({"k"});
  const Tensor v = arguments.tensor({"v"});
  AttentionOptions options;
  options.sink = arguments.optional_tensor({"sink"});
  options.q_offset = read_offset_array(arguments);
  options.q_starts = arguments.optional_tensor({"q_starts"});
  options.kv_starts = arguments.optional_tensor({"kv_starts"});
  options.kv_lengths = arguments.optional_tensor({"kv_lengths"});
  options.block_table = arguments.optional_tensor({"block_table"});
  options.k_scale = arguments.optional_tensor({"k_scale"});
  options.v_scale = arguments.optional_tensor({"v_scale"});
  const std::optional<Tensor> lists = arguments.optional_tensor({"the mask"});
  QueryOffset mask_offset = read_offset_array(arguments);
  TracedFunction mask(arguments, kMaskTable);
  TracedFunction score(arguments, "a table of the score function");
  const AttentionResult result{arguments.tensor({"out"}), arguments.tensor({"lse"})};

  if (!arguments.skip_none()) options.scale = static_cast<float>(arguments.real("scale"));
  if (!arguments.skip_none()) options.softcap = static_cast<float>(arguments.real("softcap"));
  options.causal = arguments.boolean("causal");
  if (!arguments.skip_none()) options.window = arguments.integer("window");
  read_offset_number(arguments, options.q_offset);
  options.batch_invariant = arguments.boolean("batch_invariant");
  score.read_steps(arguments);
  read_offset_number(arguments, mask_offset);
  mask.read_steps(arguments);
  if (lists) {
    const MaskShape shape = read_shape(arguments);
    const bool from_function = arguments.integer("from_function") != 0;
    options.mask = BlockMask{shape, *lists, mask.read_numbers<MaskFunction>(arguments), mask_offset,
                             from_function};
  } else if (auto function = mask.read_numbers<MaskFunction>(arguments)) {
    options.mask = std::move(*function);
  }
  options.score = score.read_numbers<ScoreFunction>(arguments);
  return {q, k, v, result, std::move(options)};
}

SPARSETILE_EXPORT_TO_PYTHON(attention, call_attention)
SPARSETILE_EXPORT_TO_PYTHON(block_mask_words, call_block_mask_words)
SPARSETILE_EXPORT_TO_PYTHON(block_mask, call_block_mask)
SPARSETILE_EXPORT_TO_PYTHON(block_mask_from_blocks, call_block_mask_from_blocks)
SPARSETILE_EXPORT_TO_PYTHON(to_blocks, call_to_blocks)
SPARSETILE_EXPORT_TO_PYTHON(density, call_density)
SPARSETILE_EXPORT_TO_PYTHON(picture, call_picture)

}  // namespace sparsetile::python
