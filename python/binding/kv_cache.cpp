// Rope, KVCache and Step. Python knows each object by a number, and releases it.

#include "sparsetile/kv_cache.h"

#include <variant>
#include <vector>

#include "attention.h"
#include "queue.h"
#include "registry.h"

namespace sparsetile::python {
namespace {

using CacheObject = std::variant<Rope, std::shared_ptr<KVCache>, Step>;
using CacheObjects = Registry<CacheObject>;

template <class T>
T next_object(Arguments& arguments) {
  const std::optional<CacheObject> found = CacheObjects::find(arguments.integer("the object"));
  const T* object = found ? std::get_if<T>(&*found) : nullptr;
  if (object == nullptr) arguments.check().fail("the object no longer exists");
  return *object;
}

std::shared_ptr<KVCache> next_cache(Arguments& arguments) {
  return next_object<std::shared_ptr<KVCache>>(arguments);
}

std::optional<double> maybe_real(Arguments& arguments, std::string_view name) {
  if (arguments.skip_none()) return std::nullopt;
  return arguments.real(name);
}

template <class T>
std::vector<T> next_reals(Arguments& arguments) {
  const std::span<const double> list = next_list<const double>(arguments);
  return {list.begin(), list.end()};
}

/// Calls that take a stream return 0, so one that makes an object writes its number to a list.
void give(std::span<std::int64_t> result, CacheObject object) {
  result[0] = CacheObjects::keep(std::move(object));
}

TVMFFIAny call_release(Arguments& arguments) {
  CacheObjects::take(arguments.integer("the object"));
  return {};
}

TVMFFIAny call_rope(Arguments& arguments) {
  const std::int64_t head_dim = arguments.integer("head_dim");
  const RopeOptions options{maybe_integer(arguments, "max_position_embeddings"),
                            arguments.boolean("interleaved")};
  RopeParameters given;
  given.rope_type = arguments.text("rope_type");
  given.original_max_position_embeddings = maybe_integer(arguments, "a length");
  given.truncate = arguments.boolean("truncate");
  for (double* number : {&given.rope_theta, &given.partial_rotary_factor}) {
    *number = maybe_real(arguments, "a parameter").value_or(*number);
  }
  for (std::optional<double>* number :
       {&given.factor, &given.attention_factor, &given.low_freq_factor, &given.high_freq_factor,
        &given.beta_fast, &given.beta_slow, &given.mscale, &given.mscale_all_dim}) {
    *number = maybe_real(arguments, "a parameter");
  }
  given.short_factor = next_reals<double>(arguments);
  given.long_factor = next_reals<double>(arguments);
  return from_integer(CacheObjects::keep(Rope(head_dim, given, options)));
}

TVMFFIAny call_apply_rope(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor x = arguments.tensor({"x"});
  const Tensor positions = arguments.tensor({"positions"});
  const Tensor out = arguments.tensor({"out"});
  const auto rope = next_object<Rope>(arguments);
  const std::optional<std::int64_t> length = maybe_integer(arguments, "length");
  return queue.run([&](const Context& context) { rope.apply(x, positions, out, length, context); });
}

KVCacheLimits next_limits(Arguments& arguments) {
  return {arguments.integer("num_pages"), arguments.integer("max_seqs"),
          arguments.integer("max_step_tokens"), maybe_integer(arguments, "max_seq_tokens")};
}

/// Without `memory`, gives the bytes that it must have. With `source`, copies that cache.
TVMFFIAny call_kv_cache(Arguments& arguments) {
  Queue queue(arguments);
  const Tensor like = arguments.tensor({"like"});
  const std::optional<Tensor> memory = arguments.optional_tensor({"memory"});
  const std::span result = next_list<std::int64_t>(arguments);
  const KVCacheLimits limits = next_limits(arguments);
  const std::shared_ptr<KVCache> source = arguments.skip_none() ? nullptr : next_cache(arguments);
  KVCacheConfig config = source ? source->config() : KVCacheConfig{};
  config.limits = limits;
  if (!source) {
    config.dtype = like.dtype;
    config.layers = arguments.integer("layers");
    config.kv_heads = arguments.integer("kv_heads");
    config.head_dim = arguments.integer("head_dim");
    config.value_dim = arguments.integer("value_dim");
    config.page_size = arguments.integer("page_size");
    if (!arguments.skip_none()) config.rope = next_object<Rope>(arguments);
    config.inline_rope = arguments.boolean("inline_rope");
    if (arguments.remaining() > 0) {
      config.fp8_scales = {next_reals<float>(arguments), next_reals<float>(arguments)};
    }
  }
  if (!memory) {
    result[0] = KVCache::memory_bytes(config);
    return from_integer(0);
  }
  return queue.run([&](const Context& context) {
    give(result, source ? std::make_shared<KVCache>(*source, limits, *memory, context)
                        : std::make_shared<KVCache>(config, *memory, context));
  });
}

TVMFFIAny call_add(Arguments& arguments) {
  const auto cache = next_cache(arguments);
  const std::int64_t seq = arguments.integer("seq");
  cache->add(seq, {maybe_integer(arguments, "window"), arguments.integer("sinks")});
  return {};
}

TVMFFIAny call_fork(Arguments& arguments) {
  const auto cache = next_cache(arguments);
  const std::int64_t parent = arguments.integer("parent");
  const std::int64_t child = arguments.integer("child");
  cache->fork(parent, child, maybe_integer(arguments, "position"));
  return {};
}

TVMFFIAny call_pop(Arguments& arguments) {
  const auto cache = next_cache(arguments);
  const std::int64_t seq = arguments.integer("seq");
  cache->pop(seq, arguments.integer("n"));
  return {};
}

TVMFFIAny call_remove(Arguments& arguments) {
  const auto cache = next_cache(arguments);
  cache->remove(arguments.integer("seq"));
  return {};
}

TVMFFIAny call_length(Arguments& arguments) {
  const auto cache = next_cache(arguments);
  return from_integer(cache->length(arguments.integer("seq")));
}

TVMFFIAny call_read_length(Arguments& arguments) {
  const auto cache = next_cache(arguments);
  return from_integer(cache->read_length(arguments.integer("seq")));
}

TVMFFIAny call_free_pages(Arguments& arguments) {
  return from_integer(next_cache(arguments)->free_pages());
}

TVMFFIAny call_begin(Arguments& arguments) {
  Queue queue(arguments);
  arguments.dl_tensor({"the cache"});
  const auto cache = next_cache(arguments);
  const std::span result = next_list<std::int64_t>(arguments);
  const std::span seqs = next_list<const std::int64_t>(arguments);
  const std::span lengths = next_list<const std::int64_t>(arguments);
  // The size of each tree, and then all their nodes.
  std::vector<std::vector<std::int64_t>> parents;
  if (arguments.remaining() > 0) {
    const std::span sizes = next_list<const std::int64_t>(arguments);
    const std::int64_t* nodes = next_list<const std::int64_t>(arguments).data();
    for (const std::int64_t size : sizes) {
      parents.emplace_back(nodes, nodes + size);
      nodes += size;
    }
  }
  return queue.run(
      [&](const Context& context) { give(result, cache->begin(seqs, lengths, parents, context)); });
}

TVMFFIAny call_accept(Arguments& arguments) {
  Queue queue(arguments);
  arguments.dl_tensor({"the cache"});
  const auto cache = next_cache(arguments);
  const std::int64_t seq = arguments.integer("seq");
  const std::int64_t leaf = arguments.integer("leaf");
  return queue.run([&](const Context& context) { cache->accept(seq, leaf, context); });
}

TVMFFIAny call_read(Arguments& arguments) {
  Queue queue(arguments);
  arguments.dl_tensor({"the cache"});
  const Tensor k = arguments.tensor({"k"});
  const Tensor v = arguments.tensor({"v"});
  const auto cache = next_cache(arguments);
  const std::int64_t seq = arguments.integer("seq");
  const std::int64_t layer = arguments.integer("layer");
  return queue.run([&](const Context& context) { cache->read(seq, layer, k, v, context); });
}

TVMFFIAny call_attend(Arguments& arguments) {
  Queue queue(arguments);
  const AttentionCall call = next_attention_call(arguments);
  const auto step = next_object<Step>(arguments);
  const std::int64_t layer = arguments.integer("layer");
  return queue.run([&](const Context& context) {
    step.attend(layer, call.q, call.k, call.v, call.result, call.options, context);
  });
}

}  // namespace

SPARSETILE_EXPORT_TO_PYTHON(release_cache_object, call_release)
SPARSETILE_EXPORT_TO_PYTHON(Rope, call_rope)
SPARSETILE_EXPORT_TO_PYTHON(apply_rope, call_apply_rope)
SPARSETILE_EXPORT_TO_PYTHON(KVCache, call_kv_cache)
SPARSETILE_EXPORT_TO_PYTHON(add, call_add)
SPARSETILE_EXPORT_TO_PYTHON(fork, call_fork)
SPARSETILE_EXPORT_TO_PYTHON(pop, call_pop)
SPARSETILE_EXPORT_TO_PYTHON(remove, call_remove)
SPARSETILE_EXPORT_TO_PYTHON(length, call_length)
SPARSETILE_EXPORT_TO_PYTHON(read_length, call_read_length)
SPARSETILE_EXPORT_TO_PYTHON(free_pages, call_free_pages)
SPARSETILE_EXPORT_TO_PYTHON(begin, call_begin)
SPARSETILE_EXPORT_TO_PYTHON(accept, call_accept)
SPARSETILE_EXPORT_TO_PYTHON(read, call_read)
SPARSETILE_EXPORT_TO_PYTHON(attend, call_attend)

}  // namespace sparsetile::python
