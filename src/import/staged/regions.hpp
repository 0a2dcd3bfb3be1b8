// Pooling over boxes of an image [batch, channels, height, width], to [boxes, channels, rows, columns]. Where
// the work depends on the largest box, the stage ends to find it.
#pragma once

#include <cstdint>

#include "import/converter.hpp"

namespace castiron {

struct Regions {
  Value boxes;   // [boxes, 4]: left, top, right and bottom
  Value images;  // [boxes]: integer positions in the batch
  double scale = 1;
  int64_t rows = 1;
  int64_t columns = 1;
};

struct Aligning {
  int64_t samples = 0;     // along each side of a bin; if 0 or less, one for each pixel that it spans
  bool half_pixel = true;  // if not, boxes are not shifted, and are at least a pixel wide
  bool takes_maximum = false;
};

Value roi_align(const Call& call, Value x, const Regions& regions, const Aligning& aligning);
// The maximum of the whole pixels in each bin, or 0 if there are none.
Value roi_max_pool(const Call& call, Value x, const Regions& regions);

}  // namespace castiron
