#include "io/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <string>
#include <system_error>

namespace expertile::io {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLfsPointer = "version https://git-lfs";

std::string last_error() { return std::generic_category().message(errno); }

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

[[noreturn]] void fail_to_open(const fs::path& path) {
  if (errno != ENOENT) fail_in(path, "cannot be opened: {}", last_error());
  std::error_code not_a_link;
  const fs::path target = fs::read_symlink(path, not_a_link);
  if (not_a_link) fail_in(path, "the file is missing");
  fail_in(path, "it is a link to {}, which is missing; a copy of a cache must follow links (cp -L)",
          target.string());
}

bool write_all(const Descriptor& file, std::span<const std::string_view> pieces) {
  for (std::string_view rest : pieces) {
    while (!rest.empty()) {
      const ssize_t written = write(file.get(), rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) rest.remove_prefix(written);
    }
  }
  return fsync(file.get()) == 0;
}

}  // namespace

bool is_present(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

MappedFile::MappedFile(fs::path path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts{};
  if (!file.is_open() || fstat(file.get(), &facts) != 0) fail_to_open(path_);
  if (!S_ISREG(facts.st_mode)) fail_in(path_, "it is a folder, pipe or device, expected a file");
  if (facts.st_size == 0) fail_in(path_, "the file is empty; was its download cut off?");

  size_ = facts.st_size;
  void* const address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (address == MAP_FAILED) fail_in(path_, "cannot be mapped: {}", last_error());
  data_.reset(static_cast<char*>(address), [size = size_](char* data) { munmap(data, size); });
  if (bytes().starts_with(kLfsPointer)) {
    fail_in(path_, "it is a Git LFS pointer, not the file itself; run `git lfs pull`");
  }
}

void MappedFile::release_pages() const { madvise(data_.get(), size_, MADV_DONTNEED); }

void write_atomically(const fs::path& path, std::span<const std::string_view> pieces) {
  std::error_code absent;
  if (const fs::file_status old = fs::status(path, absent);
      fs::exists(old) && !fs::is_regular_file(old)) {
    fail_in(path, "it is a folder, pipe or device, expected a file");
  }
  const fs::path partial =
      path.parent_path() / fmt::format(".expertile-{:08x}.partial", std::random_device()());
  const Descriptor file(open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.is_open()) fail_in(path, "cannot be written: {}", last_error());
  if (!write_all(file, pieces) || rename(partial.c_str(), path.c_str()) != 0) {
    const std::string reason = last_error();
    unlink(partial.c_str());
    fail_in(path, "cannot be written: {}", reason);
  }
}

}  // namespace expertile::io
