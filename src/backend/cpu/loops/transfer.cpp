// Arguments are copies here, since a byte that is written could otherwise be one of theirs.
#include "backend/cpu/loops/transfer.hpp"

#include <algorithm>
#include <array>

#include "backend/cpu/loops/short_vectors.hpp"

namespace castiron::cpu {
namespace {

// Rows of bytes.
struct Lines {
  std::byte* data;
  int64_t stride;
};

// Squares of whole cache lines go through a buffer, so each line is visited once. With a stride that is a
// power of two, a second visit would find it gone. Both sides must be a vector long, and the last of each
// overlaps.
template <class T>
void transpose(const Lines from, const Lines to, int64_t rows, int64_t columns) {
  constexpr int64_t width = sizeof(T);
  constexpr int64_t lanes = ShortVector<T>::lanes;
  constexpr int64_t side = 4 * lanes;
  const auto squares = [&](const Lines source, const Lines target, int64_t height, int64_t length) {
    for (int64_t next_row = 0; next_row < height; next_row += lanes) {
      const int64_t row = std::min(next_row, height - lanes);
      for (int64_t next = 0; next < length; next += lanes) {
        const int64_t column = std::min(next, length - lanes);
        transpose_square<T>(source.data + row * source.stride + column * width, source.stride,
                            target.data + column * target.stride + row * width, target.stride);
      }
    }
  };
  if (rows < side || columns < side || to.stride % 1024 != 0) return squares(from, to, rows, columns);
  std::array<std::byte, side * side * width> buffer;
  for (int64_t next_row = 0; next_row < rows; next_row += side) {
    const int64_t row = std::min(next_row, rows - side);
    for (int64_t next = 0; next < columns; next += side) {
      const int64_t column = std::min(next, columns - side);
      squares({from.data + row * from.stride + column * width, from.stride}, {buffer.data(), side * width},
              side, side);
      for (int64_t i = 0; i < side; ++i)
        std::memcpy(to.data + (column + i) * to.stride + row * width, &buffer[i * side * width],
                    side * width);
    }
  }
}

template <class T, bool Loads>
class Transfer {
 public:
  Transfer(const Access& access, const Tile& tile, int64_t rows, int64_t columns)
      : access_(access), tile_(tile), rows_(rows), columns_(columns) {}

  void run() const {
    const auto& [buffer, address, offsets, row_offsets, guard] = access_;
    const bool is_linear = offsets.column_stride == 0 && guard.column_stride == 0;
    if (is_linear && offsets.row_stride == 0 && guard.row_stride == 0 && element<uint8_t>(guard, 0, 0) != 0 &&
        move_across_rows(buffer + (address.base + element<int64_t>(offsets, 0, 0)) * width))
      return;
    const Runs runs = find_runs();
    for (int64_t row = 0; row < rows_; ++row) {
      std::byte* const own = tile_.data + row * tile_.row_stride * width;
      const int64_t start = address.base + row * address.row_stride + element<int64_t>(row_offsets, row, 0);
      if (Loads && is_linear && offsets.row_stride != 0 && row + lead < rows_) {
        const int64_t ahead = start + lead * address.row_stride + element<int64_t>(offsets, row + lead, 0);
        __builtin_prefetch(buffer + ahead * width);
        __builtin_prefetch(buffer + ahead * width + std::min<int64_t>(columns_ * width - 1, 64));
      }
      if (!is_linear) {
        if (offsets.column_stride == 0 || !holds_throughout(guard, row, columns_)) {
          move_guarded(own, start, row);
        } else if (runs.count > 0) {
          move_runs(own, start, runs);
        } else {
          move_scattered(own, start, offsets.template row<int64_t>(row));
        }
      } else if (element<uint8_t>(guard, row, 0) == 0) {
        std::memset(own, 0, columns_ * width);
      } else if (std::byte* const far = buffer + (start + element<int64_t>(offsets, row, 0)) * width;
                 address.column_stride == 1 && tile_.column_stride != 0) {
        move_row(own, far, columns_);
      } else {
        move_strided({own, tile_.column_stride * width}, {far, address.column_stride * width}, columns_);
      }
    }
  }

 private:
  static constexpr int64_t width = sizeof(T);
  static constexpr int64_t lanes = ShortVector<T>::lanes;
  static constexpr int64_t lead = 12;  // gathered rows, which cover the memory's latency

  // Of neighbouring elements, which are the same in every row.
  struct Runs {
    int64_t count = 0;
    std::array<int64_t, 33> starts;
  };

  static void move(std::byte* own, std::byte* far, int64_t count) {
    std::memcpy(Loads ? own : far, Loads ? far : own, count * width);
  }

  // A call of memcpy would cost more than a short row does. The last piece overlaps the one before.
  static void move_row(std::byte* own, std::byte* far, int64_t count) {
    constexpr int64_t piece = 4 * lanes;
    if (count < piece || count > 4 * piece) return move(own, far, count);
    for (int64_t i = 0; i + piece < count; i += piece) move(own + i * width, far + i * width, piece);
    move(own + (count - piece) * width, far + (count - piece) * width, piece);
  }

  static void move_strided(const Lines own, const Lines far, int64_t count) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i) move(own.data + i * own.stride, far.data + i * far.stride, 1);
  }

  // False if it is better done a row at a time.
  bool move_across_rows(std::byte* first) const {
    const Lines own{tile_.data, tile_.row_stride * width};
    const Lines far{first, access_.address.column_stride * width};
    if (access_.address.row_stride == 1 && tile_.column_stride == 1 && std::min(rows_, columns_) >= lanes) {
      Loads ? transpose<T>(far, own, columns_, rows_) : transpose<T>(own, far, rows_, columns_);
      return true;
    }
    // Rows as short as an image's three channels would be all overhead.
    if (columns_ >= 8 || columns_ >= rows_) return false;
    for (int64_t i = 0; i < columns_; ++i) {
      move_strided({own.data + i * tile_.column_stride * width, own.stride},
                   {first + i * far.stride, access_.address.row_stride * width}, rows_);
    }
    return true;
  }

  // None, unless they are long enough to pay.
  Runs find_runs() const {
    Runs runs;
    const Tile& offsets = access_.offsets;
    if (offsets.column_stride == 0 || offsets.row_stride != 0 || rows_ < 2 || tile_.column_stride == 0)
      return runs;
    const auto* const places = offsets.row<int64_t>(0);
    const int64_t most = std::min(columns_ / 12, std::ssize(runs.starts) - 1);
    for (int64_t i = 0; i < columns_; ++i) {
      if (i > 0 && places[i] + access_.address.column_stride == places[i - 1] + 1) continue;
      if (runs.count == most) {
        runs.count = 0;
        return runs;
      }
      runs.starts[runs.count++] = i;
    }
    runs.starts[runs.count] = columns_;
    return runs;
  }

  void move_runs(std::byte* own, int64_t start, const Runs& runs) const {
    for (int64_t run = 0; run < runs.count; ++run) {
      const int64_t i = runs.starts[run];
      const int64_t place = start + i * access_.address.column_stride + access_.offsets.row<int64_t>(0)[i];
      const int64_t count = runs.starts[run + 1] - i;
      count == 1 ? move(own + i * width, access_.buffer + place * width, 1)
                 : move(own + i * width, access_.buffer + place * width, count);
    }
  }

  void move_scattered(std::byte* own, int64_t start, const int64_t* offsets) const {
    std::byte* const buffer = access_.buffer;
    const int64_t stride = access_.address.column_stride;
    const int64_t step = tile_.column_stride * width;
    const int64_t columns = columns_;
    if (stride == 0 && step == width) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < columns; ++i) move(own + i * width, buffer + (start + offsets[i]) * width, 1);
      return;
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < columns; ++i)
      move(own + i * step, buffer + (start + i * stride + offsets[i]) * width, 1);
  }

  void move_guarded(std::byte* own, int64_t start, int64_t row) const {
    const Access access = access_;
    for (int64_t i = 0, columns = columns_, step = tile_.column_stride * width; i < columns;
         ++i, own += step) {
      if (element<uint8_t>(access.guard, row, i) == 0) {
        std::memset(own, 0, width);
        continue;
      }
      const int64_t place =
          start + i * access.address.column_stride + element<int64_t>(access.offsets, row, i);
      move(own, access.buffer + place * width, 1);
    }
  }

  Access access_;
  Tile tile_;
  int64_t rows_;
  int64_t columns_;
};

template <bool Loads>
void transfer(DType dtype, const Access& access, const Tile& tile, int64_t rows, int64_t columns) {
  switch (byte_width(dtype)) {
    case 1: return Transfer<uint8_t, Loads>(access, tile, rows, columns).run();
    case 2: return Transfer<uint16_t, Loads>(access, tile, rows, columns).run();
    case 4: return Transfer<uint32_t, Loads>(access, tile, rows, columns).run();
    default: return Transfer<uint64_t, Loads>(access, tile, rows, columns).run();
  }
}

}  // namespace

bool holds_throughout(const Tile& guard, int64_t row, int64_t columns) {
  return guard.column_stride == 0 ? *guard.row<uint8_t>(row) != 0
                                  : std::memchr(guard.row<uint8_t>(row), 0, columns) == nullptr;
}

void load_tile(DType dtype, const Access& access, const Tile& tile, int64_t rows, int64_t columns) {
  transfer<true>(dtype, access, tile, rows, columns);
}

void store_tile(DType dtype, const Access& access, const Tile& tile, int64_t rows, int64_t columns) {
  transfer<false>(dtype, access, tile, rows, columns);
}

}  // namespace castiron::cpu
