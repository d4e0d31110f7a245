#include "io/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/arithmetic.h"
#include "core/errors.h"
#include "core/tensor.h"

namespace sparsetile::io {
namespace {

using Json = nlohmann::json;
using Kind = StoredType::Kind;

constexpr std::uint64_t kLengthBytes = sizeof(std::uint64_t);
/// The format's own limit.
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;
constexpr int kMaxNesting = 32;
constexpr const char* kMetadata = "__metadata__";

const std::vector<StoredType>& known_types() {
  static const std::vector<StoredType> types = {
      {Kind::kBFloat, 2, "BF16"},   {Kind::kFloat, 2, "F16"},    {Kind::kFloat, 4, "F32"},
      {Kind::kFloat, 8, "F64"},     {Kind::kSigned, 1, "I8"},    {Kind::kSigned, 2, "I16"},
      {Kind::kSigned, 4, "I32"},    {Kind::kSigned, 8, "I64"},   {Kind::kUnsigned, 1, "U8"},
      {Kind::kUnsigned, 2, "U16"},  {Kind::kUnsigned, 4, "U32"}, {Kind::kUnsigned, 8, "U64"},
      {Kind::kOther, 1, "BOOL"},    {Kind::kE4m3, 1, "F8_E4M3"}, {Kind::kOther, 1, "F8_E5M2"},
      {Kind::kOther, 1, "F8_E8M0"}, {Kind::kOther, 8, "C64"}};
  return types;
}

StoredType type_labelled(const std::string& label) {
  const auto found = std::ranges::find(known_types(), label, &StoredType::label);
  return found != known_types().end() ? *found : StoredType{.label = printable(label)};
}

/// Takes the header as the parser's events. A document tree would hide repeated names, and cost
/// many times the header's size. Depth 1 holds the names, 2 a tensor's fields and 3 their lists.
class HeaderReader {
 public:
  explicit HeaderReader(std::shared_ptr<const InputFile> file) : file_(std::move(file)) {}

  /// Their offsets count from the end of the header.
  std::vector<StoredTensor> take_tensors() { return std::move(tensors_); }

  bool start_object(std::size_t /*size*/) { return open(depth_ < 2); }
  bool start_array(std::size_t /*size*/) { return open(depth_ == 2 && field_ != "dtype"); }
  bool end_array() { return close(); }
  bool end_object() { return close(); }
  bool null() { return check(false); }
  bool boolean(bool /*value*/) { return check(false); }
  bool number_integer(std::int64_t /*negative*/) { return check(false); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return check(false); }
  bool binary(Json::binary_t& /*value*/) { return check(false); }

  bool key(std::string& text) {
    if (depth_ == 1) {
      if (!names_.insert(text).second) refuse(fmt::format("names '{}' twice", printable(text)));
      entry_ = {};
      entry_.tensor.name = text;
    } else if (depth_ == 2) {
      field_ = text;
      if (!ignoring() && !entry_.fields.insert(text).second) refuse_entry("repeats " + text);
    }
    return true;
  }

  bool string(std::string& text) {
    if (!ignoring() && check(depth_ == 2 && field_ == "dtype")) {
      entry_.tensor.type = type_labelled(text);
    }
    return true;
  }

  bool number_unsigned(std::uint64_t value) {
    if (ignoring()) return true;
    std::vector<std::int64_t>& list = field_ == "shape" ? entry_.tensor.shape : entry_.offsets;
    check(depth_ == 3 && std::in_range<std::int64_t>(value) && list.size() < kMaxStoredRank);
    list.push_back(static_cast<std::int64_t>(value));
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) {
    refuse(fmt::format("is not valid JSON at its byte {}", position));
  }

 private:
  struct Entry {
    StoredTensor tensor;
    std::vector<std::int64_t> offsets;
    std::set<std::string> fields;
  };

  /// Metadata and unknown fields may hold anything.
  bool ignoring() const {
    return entry_.tensor.name == kMetadata ||
           (depth_ >= 2 && field_ != "dtype" && field_ != "shape" && field_ != "data_offsets");
  }

  bool check(bool value_fits) const {
    if (value_fits || ignoring()) return true;
    if (depth_ == 0) refuse("is not a JSON object");
    if (depth_ == 1) refuse_entry("is not a JSON object");
    if (field_ == "dtype") refuse_entry("has a dtype that is not a string");
    refuse_entry(fmt::format("has a bad {}, expected a list of at most {} integers from 0 to {}",
                             field_, kMaxStoredRank, "2^63 - 1"));
  }

  bool open(bool value_fits) {
    check(value_fits);
    if (++depth_ > kMaxNesting) refuse(fmt::format("nests over {} levels deep", kMaxNesting));
    return true;
  }

  bool close() {
    if (--depth_ == 1 && entry_.tensor.name != kMetadata) finish_entry();
    return true;
  }

  void finish_entry() {
    for (const std::string field : {"dtype", "shape", "data_offsets"}) {
      if (!entry_.fields.contains(field)) refuse_entry("lacks " + field);
    }
    const std::vector<std::int64_t>& offsets = entry_.offsets;
    if (offsets.size() != 2 || offsets[0] > offsets[1]) {
      refuse_entry(
          fmt::format("has data_offsets [{}], expected [begin, end]", fmt::join(offsets, ", ")));
    }
    StoredTensor& tensor = entry_.tensor;
    tensor.file = file_;
    tensor.offset = offsets[0];
    tensor.bytes = offsets[1] - offsets[0];
    const std::uint64_t required = required_bytes(tensor);
    if (tensor.type.bytes > 0 && required != tensor.bytes) {
      refuse_entry(fmt::format("is {} [{}], which takes {} bytes, but its data_offsets span {}",
                               tensor.type.name(), fmt::join(tensor.shape, ", "), required,
                               tensor.bytes));
    }
    tensors_.push_back(tensor);
  }

  [[noreturn]] void refuse(const std::string& fault) const {
    fail(file_->path(), "the safetensors header {}", fault);
  }

  [[noreturn]] void refuse_entry(const std::string& fault) const {
    fail(file_->path(), "tensor '{}' {}", printable(entry_.tensor.name), fault);
  }

  std::shared_ptr<const InputFile> file_;
  int depth_ = 0;
  std::string field_;
  Entry entry_;
  std::set<std::string> names_;
  std::vector<StoredTensor> tensors_;
};

/// Makes the offsets count from the file's start, and checks that no byte is shared or left over.
void place_tensors(const InputFile& file, std::uint64_t data_start,
                   std::vector<StoredTensor>& tensors) {
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.offset, tensor.bytes);
  });
  std::uint64_t end = data_start;
  std::string_view previous;
  for (StoredTensor& tensor : tensors) {
    tensor.offset += data_start;
    if (tensor.offset < end) {
      fail(file.path(), "tensors '{}' and '{}' overlap", printable(previous),
           printable(tensor.name));
    }
    if (tensor.offset > end) {
      fail(file.path(), "the {} bytes before tensor '{}' belong to no tensor", tensor.offset - end,
           printable(tensor.name));
    }
    end += tensor.bytes;
    if (end > file.size()) {
      fail(file.path(), "is truncated: tensor '{}' ends at byte {}, but the file has {}",
           printable(tensor.name), end, file.size());
    }
    previous = tensor.name;
  }
  if (end < file.size()) {
    fail(file.path(), "the last {} bytes belong to no tensor", file.size() - end);
  }
}

}  // namespace

std::vector<StoredTensor> read_safetensors_header(const std::shared_ptr<const InputFile>& file) {
  std::uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, file->read(0, kLengthBytes, "the header's length").data(),
              kLengthBytes);
  if (header_bytes > kMaxHeaderBytes) {
    fail(file->path(), "is not a safetensors file: its header's length is {}, expected at most {}",
         header_bytes, kMaxHeaderBytes);
  }
  HeaderReader reader(file);
  Json::sax_parse(file->read(kLengthBytes, header_bytes, "the header"), &reader);
  std::vector<StoredTensor> tensors = reader.take_tensors();
  place_tensors(*file, kLengthBytes + header_bytes, tensors);
  return tensors;
}

void write_safetensors(const std::string& path, const std::vector<TensorToWrite>& tensors,
                       const std::map<std::string, std::string>& metadata) {
  // The widest types come first, so that a reader that maps the file finds every tensor aligned.
  std::vector<const TensorToWrite*> ordered;
  ordered.reserve(tensors.size());
  for (const TensorToWrite& tensor : tensors) ordered.push_back(&tensor);
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const TensorToWrite* tensor) { return size_of(tensor->dtype); });

  Json entries = {{kMetadata, metadata}};
  std::uint64_t offset = 0;
  for (const TensorToWrite* tensor : ordered) {
    const auto type = std::ranges::find(known_types(), to_string(tensor->dtype), &StoredType::name);
    entries[tensor->name] = {{"dtype", type->label},
                             {"shape", std::vector(tensor->shape.begin(), tensor->shape.end())},
                             {"data_offsets", {offset, offset + tensor->data.size()}}};
    offset += tensor->data.size();
  }
  std::string header = entries.dump();
  const auto header_bytes = round_up<std::uint64_t>(header.size(), kLengthBytes);
  header.resize(header_bytes, ' ');

  std::vector<std::span<const std::byte>> parts = {std::as_bytes(std::span(&header_bytes, 1)),
                                                   std::as_bytes(std::span(header))};
  for (const TensorToWrite* tensor : ordered) parts.emplace_back(tensor->data);
  replace_file(path, parts);
}

}  // namespace sparsetile::io
