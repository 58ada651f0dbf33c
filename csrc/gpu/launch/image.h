// Checks that an image of device code is whole. Drivers take no size: they trust the image's own
// header, and would read past the end of a file that was cut short.
#pragma once

#include <string.h>

namespace wrnnt {

class Image {
 public:
  Image(const void* bytes, long long size)
      : bytes_(static_cast<const char*>(bytes)), size_(size < 0 ? 0 : size) {}

  // What is wrong with it, to follow "the device code", or null.
  const char* damage(bool hip) const {
    if (size_ == 0) return "is empty";
    if (hip) {
      if (field(0, 4) != kElfMagic) return "is not an AMD code object";
      // The table of sections comes last.
      const Size table = field(40, 8), table_size = field(58, 2) * field(60, 2);
      return size_ >= kElfHeaderSize && holds(table, table_size) ? nullptr : "is cut short";
    }
    if (field(0, 4) == kFatBinaryMagic) {
      const Size header_size = field(6, 2), body_size = field(8, 8);
      return size_ >= kFatHeaderSize && holds(header_size, body_size) ? nullptr : "is cut short";
    }
    const bool is_ptx = bytes_[size_ - 1] == 0 && strstr(bytes_, ".version");
    return is_ptx ? nullptr : "is neither a fat binary nor PTX";
  }

 private:
  using Size = unsigned long long;
  static constexpr Size kElfMagic = 0x464c457f, kElfHeaderSize = 64;
  static constexpr Size kFatBinaryMagic = 0xba55ed50, kFatHeaderSize = 16;

  bool holds(Size offset, Size count) const { return offset <= size_ && count <= size_ - offset; }

  // A little-endian number, or 0 past the end.
  Size field(Size offset, Size count) const {
    Size value = 0;
    if (holds(offset, count)) memcpy(&value, bytes_ + offset, count);
    return value;
  }

  const char* bytes_;
  Size size_;
};

}  // namespace wrnnt
