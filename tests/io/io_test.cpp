// Files are spelled out here byte by byte. tests/cli reads those that NumPy and safetensors write.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>

#include "core/tensor.h"
#include "io/npy.h"
#include "io/safetensors.h"
#include "sparsetile/error.h"

namespace sparsetile::io {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

template <class Number>
std::string bytes_of(const std::vector<Number>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Number)};
}

std::string safetensors(const std::string& header, std::size_t data_bytes) {
  return bytes_of<std::uint64_t>({header.size()}) + header + std::string(data_bytes, '\1');
}

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape,
                  std::string_view offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":{}}})", name, dtype, shape,
                     offsets);
}

std::string npy_with_header(const std::string& header, const std::string& data = {}) {
  return std::string(kNpyMagic) + '\2' + '\0' +
         bytes_of<std::uint32_t>({static_cast<std::uint32_t>(header.size())}) + header + data;
}

std::string npy(std::string_view descr, std::string_view shape, const std::string& data,
                std::string_view fortran_order = "False") {
  return npy_with_header(fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}  \n",
                                     descr, fortran_order, shape),
                         data);
}

class Files : public ::testing::Test {
 protected:
  Files() { fs::create_directories(folder_); }
  ~Files() override { fs::remove_all(folder_); }

  void store(const std::string& content) const {
    fs::remove(path_);
    std::ofstream(path_, std::ios::binary) << content;
  }

  std::string stored() const {
    const InputFile file(path_);
    return file.read(0, file.size(), "all");
  }

  std::vector<StoredTensor> read(const std::string& content) const {
    store(content);
    const auto file = std::make_shared<const InputFile>(path_);
    if (content.starts_with(kNpyMagic)) return {read_npy_header(file, "x")};
    return read_safetensors_header(file);
  }

  template <class Number>
  std::vector<Number> values(const std::string& content, DType dtype) const {
    const StoredTensor tensor = read(content).front();
    std::vector<Number> result(tensor.bytes / tensor.type.bytes);
    LoadedTensor(tensor).convert(dtype, 0, std::ssize(result), result.data());
    return result;
  }

  void expect_refusal(const std::string& content, const std::string& cause) const {
    EXPECT_THAT([&] { read(content); }, ThrowsMessage<InvalidArgument>(HasSubstr(cause)));
  }

  void replace(const std::string& path, const std::string& text) const {
    const std::span<const std::byte> parts[] = {std::as_bytes(std::span(text))};
    replace_file(path, parts);
  }

  fs::path folder_ = fs::path(::testing::TempDir()) / fmt::format("sparsetile-io-{}", ::getpid());
  std::string path_ = folder_ / "file";
};

TEST_F(Files, NpyInFortranOrderComesOutRowMajor) {
  const std::string data = bytes_of<std::int16_t>({0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, -11});
  EXPECT_THAT(values<std::int32_t>(npy("<i2", "(2, 3, 2)", data, "True"), DType::kInt32),
              ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, -11));
}

TEST_F(Files, NpyMayBeBigEndianAndFromPython2) {
  const std::string data("\x3f\xc0\0\0\xc1\x20\0\0", 8);
  EXPECT_THAT(values<float>(npy(">f4", "(2L,)", data), DType::kFloat32), ElementsAre(1.5, -10));
}

TEST_F(Files, UnsignedIntegersNeverTurnNegative) {
  EXPECT_THAT(values<std::int64_t>(npy("<u8", "()", std::string(8, '\xff')), DType::kInt64),
              ElementsAre(std::numeric_limits<std::int64_t>::max()));
  EXPECT_THAT(values<std::int32_t>(npy("|u1", "(1,)", "\xff"), DType::kInt32), ElementsAre(255));
}

TEST_F(Files, NarrowingCountsWhatOverflows) {
  const double infinity = std::numeric_limits<double>::infinity();
  const LoadedTensor tensor(read(npy("<f8", "(3,)", bytes_of<double>({1, -1e6, infinity})))[0]);
  std::uint16_t halves[3];
  EXPECT_EQ(tensor.convert(DType::kFloat16, 0, 3, halves), 1);
  EXPECT_THAT(halves, ElementsAre(0x3c00, 0xfc00, 0x7c00));
}

TEST_F(Files, BadNpyIsRefusedByCause) {
  expect_refusal(npy("<f4", "(3,)", "12345678"), "is truncated: float32 [3] takes 12 bytes, but 8");
  expect_refusal(npy("<f4", "(1,)", "12345678"), "is inconsistent");
  expect_refusal(npy("<f4", "(4294967296, 4294967296)", ""), "overflows");
  expect_refusal(npy("<f4", "(0, 4294967296, 4294967296)", ""), "overflows");
  expect_refusal(npy("<f4", "(-1,)", ""), "expected an extent");
  expect_refusal(npy("<f4", "(99999999999999999999,)", ""), "expected an extent");
  expect_refusal(npy("<f4", "(0,)", "", "0"), "True or False");
  expect_refusal(npy_with_header("{'descr': '<f4', 'shape': ()}"), "lacks 'fortran_order'");
  expect_refusal(npy_with_header("{'shape': (), 'shape': ()}"), "repeated key 'shape'");
  expect_refusal(npy_with_header("{'descr': [('a', '<f4')]}"), "structured");
  expect_refusal(std::string(kNpyMagic) + "\4\1", "npy version 4");
  expect_refusal(std::string(kNpyMagic) + "\2\1\xff\xff\xff\xff", "length is 4294967295");
}

TEST_F(Files, SafetensorsMayHoldMetadataUnknownTypesAndEmptyTensors) {
  const auto tensors = read(safetensors(
      fmt::format(R"({{"__metadata__":{{"shape":"x","a":[{{"b":null}}]}},{},{},{}}}  )",
                  entry("b", "F4", "[6]", "[4,7]"), entry("c", "I8", "[0,5]", "[4,4]"),
                  R"("a":{"note":[-1,{"dtype":2}],"data_offsets":[0,4],"shape":[],"dtype":"F32"})"),
      7));
  ASSERT_EQ(tensors.size(), 3);
  EXPECT_EQ(tensors[0].name + tensors[1].name + tensors[2].name, "acb");
  EXPECT_EQ(tensors[0].type.name(), "float32");
  EXPECT_THAT(tensors[1].shape, ElementsAre(0, 5));
  EXPECT_EQ(tensors[2].type.name(), "F4");
}

TEST_F(Files, BadSafetensorsIsRefusedByCause) {
  const std::string a = entry("a", "F32", "[2]", "[0,8]");
  const auto file = [](const std::string& entries, std::size_t bytes) {
    return safetensors("{" + entries + "}", bytes);
  };
  expect_refusal("", "is truncated: the header's length");
  expect_refusal(std::string(16, '\xff'), "is not a safetensors file");
  expect_refusal(bytes_of<std::uint64_t>({1000}) + "{}", "is truncated: the header takes 1000");
  expect_refusal(file(a, 7), "is truncated: tensor 'a'");
  expect_refusal(file(a, 9), "the last 1 bytes belong to no tensor");
  expect_refusal(file(a + "," + a, 8), "names 'a' twice");
  expect_refusal(file(a + "," + entry("b", "I8", "[4]", "[6,10]"), 10), "'a' and 'b' overlap");
  expect_refusal(file(a + "," + entry("b", "I8", "[4]", "[9,13]"), 13), "before tensor 'b'");
  expect_refusal(file(entry("a", "F32", "[3]", "[0,8]"), 8), "takes 12 bytes");
  expect_refusal(file(entry("a", "F32", "[2]", "[8,0]"), 8), "expected [begin, end]");
  expect_refusal(file(entry("a", "F32", "[4611686018427387906]", "[0,8]"), 8), "overflows");
  expect_refusal(file(entry("a", "F32", "[2]", "[0,18446744073709551615]"), 8), "bad data_offsets");
  for (const char* shape : {"[-2]", "[2.0]", "2", "[[2]]", "[\"2\"]", "{}", "null"}) {
    expect_refusal(file(entry("a", "F32", shape, "[0,8]"), 8), "bad shape");
  }
  expect_refusal(file(R"("a":{"dtype":"I8","shape":[]})", 0), "lacks data_offsets");
  expect_refusal(file(R"("a":{"shape":[],"shape":[]})", 0), "repeats shape");
  expect_refusal(file(R"("a":{"dtype":1})", 0), "dtype that is not a string");
  expect_refusal(file(R"("a":[])", 0), "tensor 'a' is not a JSON object");
  expect_refusal(safetensors("[]", 0), "header is not a JSON object");
  expect_refusal(file(a + ",", 8), "not valid JSON");
  expect_refusal(file(R"("__metadata__":)" + std::string(1000000, '['), 0), "levels deep");
}

/// Changes a file in one place, favouring the characters that headers are made of.
void mutate(std::string& content, std::mt19937& random) {
  constexpr std::string_view kSyntax = "0123456789-[]{}(),:\"' FfiuV<>";
  const std::size_t at = random() % (content.size() + 1);
  const char character =
      random() % 4 == 0 ? static_cast<char>(random()) : kSyntax[random() % kSyntax.size()];
  switch (random() % 8) {
    case 0:
      content.resize(at);
      break;
    case 1:
      content.insert(at, 1 + random() % 20, character);
      break;
    case 2:
      content.erase(at, 1 + random() % 4);
      break;
    default:
      content.replace(at, 1, 1, character);
  }
}

TEST_F(Files, MutatedFilesAreRefusedOrReadWithinBounds) {
  const std::string header =
      fmt::format(R"({{"__metadata__":{{"k":"v"}},{},{}}})", entry("q", "BF16", "[2,3]", "[0,12]"),
                  entry("indices", "I64", "[1,2]", "[12,28]"));
  const std::string dictionary = "{'descr': '>f8', 'fortran_order': True, 'shape': (2, 3), }\n";
  std::mt19937 random(1);
  int accepted = 0;
  int refused = 0;
  for (int trial = 0; trial < 6000; ++trial) {
    // Half of the trials keep the header's length right, to reach the checks behind it.
    const bool is_npy = trial % 2 == 0;
    const bool header_only = trial % 4 < 2;
    std::string text = is_npy ? dictionary : header;
    if (header_only) mutate(text, random);
    std::string content =
        is_npy ? npy_with_header(text, std::string(48, '\1')) : safetensors(text, 28);
    if (!header_only) mutate(content, random);
    try {
      for (const StoredTensor& tensor : read(content)) {
        ASSERT_LE(tensor.offset + tensor.bytes, content.size()) << "trial " << trial;
        const std::optional<DType> dtype = tensor.type.nearest_dtype();
        if (!dtype) continue;
        const std::int64_t count = element_count(Dims(tensor.shape));
        ASSERT_EQ(count * tensor.type.bytes, tensor.bytes) << "trial " << trial;
        std::vector<std::byte> target(count * size_of(*dtype));
        LoadedTensor(tensor).convert(*dtype, 0, count, target.data());
      }
      ++accepted;
    } catch (const InvalidArgument& error) {
      ASSERT_THAT(error.what(), ::testing::StartsWith(path_)) << "trial " << trial;
      ++refused;
    }
  }
  EXPECT_GT(accepted, 300);
  EXPECT_GT(refused, 3000);
}

TEST_F(Files, WrittenTensorsAreAligned) {
  write_safetensors(path_,
                    {{"out", DType::kBFloat16, {3}, std::vector(6, std::byte{'o'})},
                     {"lse", DType::kFloat32, {}, std::vector(4, std::byte{'l'})}},
                    {{"device", "cpu"}});
  EXPECT_THAT(stored(), ::testing::EndsWith("lllloooooo"));
  for (const StoredTensor& tensor : read(stored())) {
    EXPECT_EQ(tensor.offset % tensor.type.bytes, 0) << tensor.name;
  }
}

TEST_F(Files, ReplacingFollowsALinkAndKeepsTheMode) {
  constexpr auto kPrivate = fs::perms::owner_read | fs::perms::owner_write;
  store("old");
  fs::permissions(path_, kPrivate);
  fs::create_symlink(path_, folder_ / "link");
  replace(folder_ / "link", "new");
  EXPECT_EQ(stored(), "new");
  EXPECT_TRUE(fs::is_symlink(folder_ / "link"));
  EXPECT_EQ(fs::status(path_).permissions(), kPrivate);
}

TEST_F(Files, AFailedWriteLeavesTheOldFileAndNoOther) {
  store("old");
  rlimit before{};
  ::getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{16, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &small);
  EXPECT_THAT([&] { replace(path_, std::string(100, 'n')); },
              ThrowsMessage<InvalidArgument>(HasSubstr("File too large")));
  ::setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(stored(), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);
}

}  // namespace
}  // namespace sparsetile::io
