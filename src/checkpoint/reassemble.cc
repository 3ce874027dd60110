#include "checkpoint/reassemble.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/memory.h"
#include "base/status.h"
#include "ndarray/convert.h"

namespace kvstore::checkpoint {
namespace {

// The elements that a saved block and the wanted one share.
struct Overlap {
  const Piece* piece;
  std::size_t start_in_piece;
  std::size_t start_in_block;
  std::size_t count;
  // False if the saved state is of another optimizer than the first overlapping block's.
  bool has_usable_state;

  bool Has(std::size_t array) const {
    return array < piece->arrays.size() && piece->arrays[array] &&
           (array < kFirstStateArray || has_usable_state);
  }
};

std::vector<Overlap> FindOverlaps(std::span<const Piece> pieces, const KeySpec& layout,
                                  std::uint32_t block) {
  const KeySpec& saved = *pieces.front().key;
  const std::int64_t begin = layout.ElementOffset(block);
  const std::int64_t end = begin + layout.ElementCount(block);
  // A key with no elements has one block, which is empty.
  const std::int64_t stride = std::max<std::int64_t>(saved.ElementCount(0), 1);
  const std::int64_t first = begin / stride;
  const std::int64_t last = std::max(begin, end - 1) / stride;

  std::vector<Overlap> overlaps;
  for (const Piece& piece : pieces.subspan(first, last - first + 1)) {
    const std::int64_t piece_begin = saved.ElementOffset(piece.block);
    const std::int64_t from = std::max(begin, piece_begin);
    const std::int64_t to = std::min(end, piece_begin + saved.ElementCount(piece.block));
    overlaps.push_back({.piece = &piece,
                        .start_in_piece = static_cast<std::size_t>(from - piece_begin),
                        .start_in_block = static_cast<std::size_t>(from - begin),
                        .count = static_cast<std::size_t>(to - from),
                        .has_usable_state = piece.rule == pieces[first].rule});
  }
  return overlaps;
}

// One call maps fresh memory faster than a fault for each page does. It is only a hint.
void MapPages([[maybe_unused]] const Buffer& buffer) {
#ifdef MADV_POPULATE_WRITE
  const std::size_t page = getpagesize();
  if (buffer.size < 16 * page) return;
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(buffer.data) % page;
  madvise(buffer.data + skipped, buffer.size - skipped, MADV_POPULATE_WRITE);
#endif
}

// Reads one array of the block, which is null if no piece has it. The master needs `value`.
absl::StatusOr<Buffer> Gather(const std::vector<Overlap>& overlaps, const KeySpec& layout,
                              std::uint32_t block, std::size_t array, const Buffer& value) {
  if (std::ranges::none_of(overlaps, [&](const Overlap& overlap) { return overlap.Has(array); })) {
    return Buffer{};
  }
  Buffer buffer = AllocateBuffer(ArrayBytes(layout, block, array));
  MapPages(buffer);
  const DType dtype = ArrayDType(layout, array);
  const std::size_t element = SizeOf(dtype);
  for (const Overlap& overlap : overlaps) {
    const std::span out(buffer.data + overlap.start_in_block * element, overlap.count * element);
    if (overlap.Has(array)) {
      KV_RETURN_IF_ERROR(overlap.piece->Read(array, overlap.start_in_piece * element, out));
    } else if (array == kMasterArray) {
      Convert(layout.dtype(), value.data + overlap.start_in_block * SizeOf(layout.dtype()), dtype,
              out.data(), static_cast<std::int64_t>(overlap.count));
    } else {
      std::ranges::fill(out, std::byte{0});
    }
  }
  return buffer;
}

}  // namespace

absl::StatusOr<BlockImage> Reassemble(std::span<const Piece> pieces, const KeySpec& layout,
                                      std::uint32_t block) {
  const std::vector<Overlap> overlaps = FindOverlaps(pieces, layout, block);
  std::size_t num_arrays = 0;
  for (const Overlap& overlap : overlaps) {
    if (overlap.has_usable_state) num_arrays = std::max(num_arrays, overlap.piece->arrays.size());
  }

  std::vector<Buffer> arrays(num_arrays);
  for (std::size_t array = 0; array < num_arrays; ++array) {
    KV_ASSIGN_OR_RETURN(arrays[array], Gather(overlaps, layout, block, array, arrays[kValueArray]));
  }
  const Piece& first = *overlaps.front().piece;
  return BlockImage{.value = arrays[kValueArray],
                    .master = arrays[kMasterArray],
                    .state = {arrays.begin() + kFirstStateArray, arrays.end()},
                    .rule = first.rule,
                    .step = first.step};
}

}  // namespace kvstore::checkpoint
