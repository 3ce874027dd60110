#include "base/shared_arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <iterator>
#include <utility>

#include "glog/logging.h"

namespace kvstore {
namespace {

// Pages take no memory until they are written, so the end of a chunk is no loss.
constexpr std::size_t kChunkBytes = std::size_t{64} << 20;

std::size_t PageBytes() { return static_cast<std::size_t>(getpagesize()); }

std::size_t WholePages(std::size_t size) { return RoundUp(size, PageBytes()); }

std::atomic<std::uint64_t> bytes_in_process = 0;

std::byte* PageOf(std::byte* address) {
  return address - reinterpret_cast<std::uintptr_t>(address) % PageBytes();
}

}  // namespace

std::shared_ptr<SharedArena> SharedArena::Make() {
  UniqueFd file(memfd_create("kvstore-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.valid() || fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0)
    return nullptr;
  return std::make_shared<SharedArena>(std::move(file));
}

SharedArena::~SharedArena() {
  for (const auto& [begin, chunk] : chunks_) munmap(begin, chunk.size);
  bytes_in_process -= allocated_bytes_;
}

std::byte* SharedArena::Allocate(std::size_t size) {
  // The kernel overcommits, and would accept a size that can never be backed.
  if (size < kSmallestShared || size > PhysicalMemory()) return nullptr;
  size = WholePages(size);
  std::byte* memory = Reserve(size);
  // Populating is faster than a fault for each page, and reports a lack of memory as an error
  // instead of a signal. Old kernels refuse it with EINVAL.
  const bool usable =
      memory != nullptr && (madvise(memory, size, MADV_POPULATE_WRITE) == 0 || errno == EINVAL);
  if (!usable) return nullptr;
  allocated_bytes_ += size;
  bytes_in_process += size;
  return memory;
}

bool SharedArena::Release(const Buffer& unused) {
  const std::size_t size = WholePages(unused.size);
  // A peer that was only suspended may still read the file's pages under a withdrawn buffer.
  if (IsWithdrawn(unused) || madvise(unused.data, size, MADV_REMOVE) != 0) return false;
  allocated_bytes_ -= size;
  bytes_in_process -= size;
  return true;
}

std::uint64_t SharedArena::BytesInProcess() { return bytes_in_process; }

std::byte* SharedArena::Reserve(std::size_t size) {
  const std::lock_guard lock(mutex_);
  if (size >= kChunkBytes) return AddChunk(size);
  if (size > left_) {
    next_ = AddChunk(kChunkBytes);
    left_ = next_ != nullptr ? kChunkBytes : 0;
    if (next_ == nullptr) return nullptr;
  }
  left_ -= size;
  return std::exchange(next_, next_ + size);
}

std::byte* SharedArena::AddChunk(std::size_t size) {
  // Growing a file beyond `ulimit -f` would kill the process.
  rlimit limit = {};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || file_bytes_ + size > limit.rlim_cur ||
      ftruncate(file(), static_cast<off_t>(file_bytes_ + size)) != 0) {
    return nullptr;
  }
  const std::uint64_t offset = std::exchange(file_bytes_, file_bytes_ + size);
  void* mapped =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file(), static_cast<off_t>(offset));
  if (mapped == MAP_FAILED) return nullptr;
  return chunks_.emplace(static_cast<std::byte*>(mapped), Chunk{size, offset}).first->first;
}

std::optional<std::uint64_t> SharedArena::OffsetOf(const Buffer& bytes) const {
  const std::lock_guard lock(mutex_);
  const auto after = chunks_.upper_bound(bytes.data);
  if (after == chunks_.begin()) return std::nullopt;
  const auto& [begin, chunk] = *std::prev(after);
  if (bytes.data + bytes.size > begin + chunk.size || HasWithdrawnPage(bytes)) return std::nullopt;
  return chunk.offset + (bytes.data - begin);
}

bool SharedArena::IsWithdrawn(const Buffer& bytes) const {
  const std::lock_guard lock(mutex_);
  return HasWithdrawnPage(bytes);
}

bool SharedArena::HasWithdrawnPage(const Buffer& bytes) const {
  const auto withdrawn = withdrawn_pages_.lower_bound(PageOf(bytes.data));
  return withdrawn != withdrawn_pages_.end() && *withdrawn < bytes.data + bytes.size;
}

std::uint64_t SharedArena::OffsetInChunk(std::byte* address) const {
  const auto& [begin, chunk] = *std::prev(chunks_.upper_bound(address));
  return chunk.offset + (address - begin);
}

void SharedArena::Withdraw(const Buffer& bytes) {
  const std::lock_guard lock(mutex_);
  const std::byte* end = bytes.data + bytes.size;
  for (std::byte* page = PageOf(bytes.data); page < end; page += PageBytes()) {
    // A second private mapping of a page would lose what has been written since the first.
    std::byte* first = page;
    while (page < end && withdrawn_pages_.insert(page).second) page += PageBytes();
    if (page == first) continue;
    PCHECK(mmap(first, page - first, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, file(),
                static_cast<off_t>(OffsetInChunk(first))) == first)
        << "cannot take shared memory back from a peer. Raise vm.max_map_count";
  }
}

}  // namespace kvstore
