#include "jit/disk_cache.hpp"

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <vector>

namespace expertile::jit {
namespace {

namespace fs = std::filesystem;

class DiskCacheTest : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder); }
  fs::path only_entry() const { return fs::directory_iterator(folder)->path(); }

  fs::path folder = fs::path(testing::TempDir()) / ("expertile-cache-" + std::to_string(getpid()));
  DiskCache cache{folder};
};

TEST_F(DiskCacheTest, ReturnsWhatWasStoredUnderThatKeyAlone) {
  const std::string value("a\0b", 3);
  cache.store("key", value);
  EXPECT_EQ(cache.find("key"), value);
  EXPECT_EQ(cache.find("other"), std::nullopt);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
}

TEST_F(DiskCacheTest, ReplacesATruncatedEntry) {
  cache.store("key", "a kernel");
  fs::resize_file(only_entry(), fs::file_size(only_entry()) - 1);
  EXPECT_EQ(cache.find("key"), std::nullopt);
  cache.store("key", "a kernel");
  EXPECT_EQ(cache.find("key"), "a kernel");
}

TEST_F(DiskCacheTest, IgnoresAnEntryThatOthersCouldWrite) {
  cache.store("key", "a kernel");
  fs::permissions(only_entry(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(cache.find("key"), std::nullopt);
}

TEST_F(DiskCacheTest, KeepsItsEntriesToItsUserWhateverTheUmask) {
  const mode_t before = umask(0);
  cache.store("key", "a kernel");
  umask(before);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(only_entry()).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(DiskCacheTest, ReplacesAPipeInTheWay) {
  cache.store("key", "a kernel");
  const fs::path entry = only_entry();
  fs::remove(entry);
  ASSERT_EQ(mkfifo(entry.c_str(), S_IRUSR | S_IWUSR), 0);
  EXPECT_EQ(cache.find("key"), std::nullopt);
  cache.store("key", "a kernel");
  EXPECT_EQ(cache.find("key"), "a kernel");
}

TEST_F(DiskCacheTest, AnEntryStaysWholeWhileProcessesRaceAndAreKilled) {
  constexpr int kWriters = 8;
  const std::string value(100'000, 'k');
  std::vector<pid_t> writers;
  for (int i = 0; i < kWriters; ++i) {
    const pid_t writer = fork();
    ASSERT_GE(writer, 0);
    if (writer == 0) {
      for (int round = 0; round < 1000; ++round) cache.store("key", value);
      _exit(0);
    }
    writers.push_back(writer);
  }
  cache.store("key", value);
  for (const pid_t writer : writers) {
    for (int i = 0; i < 50; ++i) EXPECT_TRUE(cache.find("key") == value);
    kill(writer, SIGKILL);
    waitpid(writer, nullptr, 0);
  }
  EXPECT_TRUE(cache.find("key") == value);
}

TEST_F(DiskCacheTest, ForgetsWhenItsFolderCannotBeMade) {
  std::ofstream(folder) << "a file in the way";
  const DiskCache blocked(folder / "cache");
  blocked.store("key", "a kernel");
  EXPECT_EQ(blocked.find("key"), std::nullopt);
}

}  // namespace
}  // namespace expertile::jit
