#include "gpu/disk_cache.h"

#include <gtest/gtest.h>
#include <unistd.h>
#include <optional>

#include <array>
#include <fstream>
#include <thread>

#include "scratch.h"

namespace sparsetile::gpu {
namespace {

namespace fs = std::filesystem;
using namespace std::literals;
using test::ScopedVariable;

class DiskCacheTest : public testing::Test {
 protected:
  fs::path stored_entry() {
    EXPECT_FALSE(cache.store("key", image));
    return scratch.files().at(0);
  }

  const test::ScratchCache scratch{};
  const DiskCache cache{scratch.folder()};
  const KernelImage image{.cubin = "\177ELF\0\0\r\n\377 code"s, .log = "Used 24 registers\n"};
};

TEST_F(DiskCacheTest, GivesBackWhatWasStoredUnderThatKeyOnly) {
  EXPECT_FALSE(cache.load("key"));
  stored_entry();
  EXPECT_EQ(cache.load("key"), image);
  EXPECT_FALSE(cache.load("other"));
}

TEST_F(DiskCacheTest, CreatesItsFolder) {
  const DiskCache nested(scratch.folder() / "not" / "yet");
  EXPECT_FALSE(nested.store("key", image));
  EXPECT_EQ(nested.load("key"), image);
}

TEST_F(DiskCacheTest, RefusesEveryTruncation) {
  const fs::path entry = stored_entry();
  for (auto size = fs::file_size(entry); size-- > 0;) {
    fs::resize_file(entry, size);
    EXPECT_FALSE(cache.load("key")) << size << " bytes";
  }
}

TEST_F(DiskCacheTest, RefusesAChangeToAnyByte) {
  const auto size = static_cast<std::streamoff>(fs::file_size(stored_entry()));
  for (std::streamoff offset = 0; offset < size; ++offset) {
    std::fstream file(stored_entry(), std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(offset).get();
    file.seekp(offset).put(static_cast<char>(byte ^ 1)).flush();
    EXPECT_FALSE(cache.load("key")) << "byte " << offset;
  }
}

TEST_F(DiskCacheTest, RefusesAnEntryUnderAnotherName) {
  fs::copy_file(stored_entry(), scratch.folder() / "other.kernel");
  EXPECT_FALSE(cache.load("other"));
}

TEST_F(DiskCacheTest, LeavesNothingBehindWhenAnEntryCannotBeReplaced) {
  fs::create_directory(scratch.folder() / "key.kernel");
  EXPECT_TRUE(cache.store("key", image));
  EXPECT_FALSE(cache.load("key"));
  EXPECT_EQ(scratch.files().size(), 1U);
}

TEST_F(DiskCacheTest, KeepsNothingWithoutAFolder) {
  const DiskCache nowhere{fs::path()};
  EXPECT_TRUE(nowhere.store("key", image));
  EXPECT_FALSE(nowhere.load("key"));
}

TEST_F(DiskCacheTest, ReadsFromAFolderThatItCannotWrite) {
  fs::permissions(stored_entry(), fs::perms::others_read, fs::perm_options::add);
  fs::permissions(scratch.folder(), static_cast<fs::perms>(0555));
  // Permissions do not bind root, so it acts as nobody for these two calls.
  constexpr uid_t kNobody = 65534;
  const bool is_root = geteuid() == 0;
  if (is_root && seteuid(kNobody) != 0) GTEST_SKIP() << "root is the only user";
  const std::error_code error = cache.store("other", image);
  const std::optional<KernelImage> loaded = cache.load("key");
  ASSERT_TRUE(!is_root || seteuid(0) == 0);
  fs::permissions(scratch.folder(), fs::perms::owner_all);

  EXPECT_EQ(error, std::errc::permission_denied);
  EXPECT_EQ(loaded, image);
}

TEST_F(DiskCacheTest, RacingWritersNeverExposeAPartialEntry) {
  constexpr std::size_t kBytes = 100'000;
  const auto race = [&](char letter) {
    for (int round = 0; round < 50; ++round) {
      ASSERT_FALSE(cache.store("key", {.cubin = std::string(kBytes, letter), .log = {letter}}));
      const std::optional<KernelImage> loaded = cache.load("key");
      ASSERT_TRUE(loaded);
      ASSERT_TRUE(loaded->cubin == std::string(kBytes, loaded->log.at(0)));
    }
  };
  std::array racers{std::thread(race, 'a'), std::thread(race, 'b'), std::thread(race, 'c')};
  for (std::thread& racer : racers) racer.join();
  EXPECT_EQ(scratch.files().size(), 1U);
}

TEST(Digest, DependsOnWhereEachPartEnds) {
  EXPECT_NE(digest(std::array{"ab"sv, "c"sv}), digest(std::array{"a"sv, "bc"sv}));
}

TEST(CacheFolder, FollowsTheEnvironment) {
  const ScopedVariable no_name("SPARSETILE_CACHE_DIR", "");
  const ScopedVariable no_base("XDG_CACHE_HOME", "relative paths do not count");
  const ScopedVariable no_home("HOME", nullptr);
  EXPECT_EQ(cache_folder(), "");
  const ScopedVariable home("HOME", "/home/user");
  EXPECT_EQ(cache_folder(), "/home/user/.cache/sparsetile");
  const ScopedVariable base("XDG_CACHE_HOME", "/caches");
  EXPECT_EQ(cache_folder(), "/caches/sparsetile");
  const ScopedVariable name("SPARSETILE_CACHE_DIR", "/kernels");
  EXPECT_EQ(cache_folder(), "/kernels");
}

}  // namespace
}  // namespace sparsetile::gpu
