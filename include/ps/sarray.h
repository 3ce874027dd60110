#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <ostream>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "ps/internal/utils.h"
#include "ps/range.h"

namespace ps {

// An array whose copies share their elements. One that outgrows its capacity moves to new storage,
// and the other copies stay behind.
template <typename V>
class SArray {
 public:
  SArray() = default;
  SArray(const SArray&) = default;
  SArray& operator=(const SArray&) = default;
  // There are no moves: programs go on using an array that they have passed through std::move.
  ~SArray() = default;

  explicit SArray(std::size_t size, V fill = V()) { resize(size, fill); }

  // These copy the elements.
  explicit SArray(const std::vector<V>& elements) { CopyFrom(elements.begin(), elements.end()); }
  template <typename W>
  SArray(const std::initializer_list<W>& elements) {
    CopyFrom(elements.begin(), elements.end());
  }
  template <typename W>
  SArray& operator=(const std::initializer_list<W>& elements) {
    CopyFrom(elements.begin(), elements.end());
    return *this;
  }

  // These share the caller's elements. If `deletable`, the last copy calls delete[].
  SArray(V* data, std::size_t size, bool deletable = false) {
    reset(data, size, [deletable](V* elements) {
      if (deletable) delete[] elements;
    });
  }
  explicit SArray(const std::shared_ptr<std::vector<V>>& elements)
      : SArray(elements, elements->data(), elements->size(), elements->size()) {}

  // These share another array's bytes, and read them as another type.
  template <typename W>
  explicit SArray(const SArray<W>& other) {
    *this = other;
  }
  template <typename W>
  SArray& operator=(const SArray<W>& other) {
    const std::size_t bytes = other.size() * sizeof(W);
    if (bytes % sizeof(V) != 0) {
      shim::Fail("an SArray of ", bytes, " bytes cannot be read as elements of ", sizeof(V),
                 " bytes. Use one type, and one size of key, on both sides.");
    }
    *this = SArray(other.ptr(), reinterpret_cast<V*>(other.data()), bytes / sizeof(V),
                   other.capacity() * sizeof(W) / sizeof(V));
    return *this;
  }

  // These two write into the present storage if there is room, so they can fill a segment.
  void CopyFrom(const V* source, std::size_t size) {
    if (size > capacity_) return CopyFrom(source, source + size);
    if (source != data()) std::copy_n(source, size, data());
    size_ = size;
  }
  void CopyFrom(const SArray& source) { CopyFrom(source.data(), source.size()); }

  template <typename Iterator>
  void CopyFrom(const Iterator& first, const Iterator& last) {
    const SArray fresh = Uninitialized(static_cast<std::size_t>(std::distance(first, last)));
    std::copy(first, last, fresh.data());
    *this = fresh;
  }

  template <typename Deleter>
  void reset(V* data, std::size_t size, Deleter deleter) {
    ptr_.reset(data, std::move(deleter));
    size_ = capacity_ = size;
  }

  void reserve(std::size_t capacity) {
    if (capacity <= capacity_) return;
    const SArray larger = Uninitialized(capacity);
    std::copy(begin(), end(), larger.data());
    ptr_ = larger.ptr_;
    capacity_ = capacity;
  }
  void resize(std::size_t size, V fill = V()) {
    reserve(size);
    if (size > size_) std::fill(end(), begin() + size, fill);
    size_ = size;
  }
  // Lets go of the storage.
  void clear() { *this = SArray(); }

  void push_back(V element) {
    MakeRoomFor(1);
    data()[size_++] = element;
  }
  void pop_back() {
    if (!empty()) --size_;
  }
  void append(const SArray& more) {
    MakeRoomFor(more.size());
    std::copy(more.begin(), more.end(), end());
    size_ += more.size();
  }

  // Shares the elements from `from` up to `to`.
  SArray segment(std::size_t from, std::size_t to) const {
    if (from > to || to > size_) {
      shim::Fail("an SArray of ", size_, " elements has no segment(", from, ", ", to, ").");
    }
    return SArray(ptr_, data() + from, to - from, to - from);
  }

  bool empty() const { return size_ == 0; }
  std::size_t size() const { return size_; }
  std::size_t capacity() const { return capacity_; }
  V* data() const { return ptr_.get(); }
  std::shared_ptr<V>& ptr() { return ptr_; }
  const std::shared_ptr<V>& ptr() const { return ptr_; }

  V* begin() { return data(); }
  const V* begin() const { return data(); }
  V* end() { return data() + size_; }
  const V* end() const { return data() + size_; }
  V& operator[](std::size_t index) { return data()[index]; }
  const V& operator[](std::size_t index) const { return data()[index]; }
  V front() const { return NotEmpty()[0]; }
  V back() const { return NotEmpty()[size_ - 1]; }

 private:
  template <typename Owner>
  SArray(const std::shared_ptr<Owner>& owner, V* data, std::size_t size, std::size_t capacity)
      : ptr_(owner, data), size_(size), capacity_(capacity) {}

  static SArray Uninitialized(std::size_t size) {
    return size == 0 ? SArray() : SArray(new V[size], size, true);
  }

  void MakeRoomFor(std::size_t more) {
    if (size_ + more > capacity_) reserve(size_ + std::max(size_, more));
  }

  const V* NotEmpty() const {
    if (empty()) shim::Fail("an empty SArray has no front() or back().");
    return data();
  }

  std::shared_ptr<V> ptr_;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

// The indices of an ascending array's elements from `lower` up to `upper`.
template <typename V>
Range FindRange(const SArray<V>& sorted, V lower, V upper) {
  if (!(lower < upper)) return Range();
  const auto index_of = [&](V bound) {
    return static_cast<std::uint64_t>(std::lower_bound(sorted.begin(), sorted.end(), bound) -
                                      sorted.begin());
  };
  return Range(index_of(lower), index_of(upper));
}

// "[12]: 0 1 2 3 4 ... 7 8 9 10 11 ", with `shown` elements from each end.
template <typename V>
std::string DebugStr(const V* data, int size, int shown = 5) {
  std::ostringstream text;
  text << '[' << size << "]: ";
  for (int i = 0; i < size; ++i) {
    if (i == shown && size >= 2 * shown) {
      text << "... ";
      i = size - shown;
    }
    if (i < size) text << data[i] << ' ';
  }
  return text.str();
}

template <typename V>
std::ostream& operator<<(std::ostream& stream, const SArray<V>& array) {
  return stream << DebugStr(array.data(), static_cast<int>(array.size()));
}

}  // namespace ps
