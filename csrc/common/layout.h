// Where utterances and cells lie: checks lengths and labels, and maps a row of scores to its slot.
// Later stages trust only what is recorded here, which is why bad input touches no stray memory.
#pragma once

#include "common/state.h"

namespace wrnnt {

WRNNT_INLINE Offset read_index(const void* array, bool is_int64, Offset index) {
  return is_int64 ? static_cast<const long long*>(array)[index]
                  : static_cast<const int*>(array)[index];
}

// The room that utterances take when packed.
struct Extent {
  Offset cells;
  Offset labels;
};

WRNNT_INLINE Extent operator+(Extent a, Extent b) {
  return {a.cells + b.cells, a.labels + b.labels};
}

// Capped at 2^31, more than any batch holds, so that sums of wild lengths cannot wrap.
WRNNT_INLINE Offset capped(Offset count) { return lesser(greater(count, 0LL), 1LL << 31); }

WRNNT_INLINE Extent extent_of(const wrnnt_batch& batch, int n) {
  const Offset frames = capped(read_index(batch.frames_lengths, batch.int64_frames_lengths, n));
  const Offset labels = capped(read_index(batch.labels_lengths, batch.int64_labels_lengths, n));
  return {capped(frames * (labels + 1)), labels};
}

// When packed lengths do not add up, no utterance's place is known and all count as bad.
WRNNT_INLINE bool adds_up(const wrnnt_batch& batch, Extent all) {
  return !batch.packed ||
         (all.cells == batch.cells && (!batch.flat_labels || all.labels == batch.max_labels));
}

// `before` is the extent of utterances 0 to n - 1, and matters only when packed.
WRNNT_INLINE Utterance lay_out(const wrnnt_batch& batch, int n, Extent before, bool placed) {
  Utterance utterance = {};
  if (!placed) return utterance;
  utterance.first_cell = batch.packed ? int(before.cells) : n * batch.frames * batch.width;
  utterance.first_label = batch.flat_labels ? int(before.labels) : n * batch.max_labels;
  const Offset frames = read_index(batch.frames_lengths, batch.int64_frames_lengths, n);
  const Offset labels = read_index(batch.labels_lengths, batch.int64_labels_lengths, n);
  if (frames < 1 || frames > batch.frames || labels < 0 || labels > batch.max_labels) {
    return utterance;
  }
  utterance.frames = int(frames);
  utterance.labels = int(labels);
  Lattice& lattice = utterance.lattice;
  lattice.topology = kByDiagonal;
  lattice.first_slot = utterance.first_cell;
  lattice.rows = utterance.frames;
  lattice.width = utterance.labels + 1;
  lattice.end_column = utterance.labels;
  return utterance;
}

constexpr int kNoLabel = -1;

// The column of scores for the label at `position`; kNoLabel if there is none, or it is bad.
WRNNT_INLINE int label_at(const wrnnt_batch& batch, const Utterance& utterance, int position) {
  if (position >= utterance.labels) return kNoLabel;
  if (batch.gathered) return 1;
  const Offset label =
      read_index(batch.labels, batch.int64_labels, utterance.first_label + position);
  const bool good =
      label >= 0 && label < batch.vocabulary && (label != batch.blank || batch.allow_blank_label);
  return good ? int(label) : int(kNoLabel);
}

template <typename Real>
WRNNT_INLINE void record(const wrnnt_batch& batch, int n, Utterance utterance, bool bad_label) {
  utterance.lattice.poisoned = bad_label || utterance.frames == 0;
  utterances_of(batch)[n] = utterance;
  static_cast<Real*>(batch.costs)[n] = utterance.lattice.poisoned;
}

struct Cell {
  int index;  // its row among all the batch's rows
  int utterance;
  int frame;
  int position;
  bool live;
};

// The position of the first cell of a cropped utterance's live frame. It may be negative.
WRNNT_INLINE int band_start(const wrnnt_batch& batch, int n, int frame) {
  const Utterance& utterance = utterances_of(batch)[n];
  const int cell = (n * batch.frames + utterance.begin_frame + frame) * batch.width;
  const Offset start = batch.ranges ? batch.ranges[cell] : 0;
  return int(lesser(greater(start, 0LL), Offset(batch.max_labels))) - utterance.begin_position;
}

// The last utterance that starts at or before a packed cell.
WRNNT_INLINE int packed_utterance(const wrnnt_batch& batch, int index) {
  const Utterance* utterances = utterances_of(batch);
  // Bucketed batches have utterances of much the same size, so a guess spares most searches.
  const int last = batch.utterances - 1;
  int n = lesser(int(float(index) * batch.utterances * reciprocal(float(batch.cells))), last);
  const int begin = utterances[n].first_cell, end = utterances[lesser(n + 1, last)].first_cell;
  if (begin <= index && (index < end || n == last)) return n;
  n = 0;
  for (int count = batch.utterances; count > 1;) {
    const int half = count / 2;
    if (utterances[n + half].first_cell <= index) n += half;
    count -= half;
  }
  return n;
}

WRNNT_INLINE Cell locate(const wrnnt_batch& batch, int index) {
  const Utterance* utterances = utterances_of(batch);
  unsigned n = 0, offset, width;
  if (batch.packed) {
    n = packed_utterance(batch, index);
    offset = index - utterances[n].first_cell;
    width = utterances[n].labels + 1;
  } else {
    width = batch.width;
    n = unsigned(index) / (batch.frames * width);
    offset = index - n * batch.frames * width;
  }
  Cell cell = {index, int(n), int(offset / width), int(offset % width), false};
  if (batch.cropped) cell.frame -= utterances[n].begin_frame;
  if (!within(cell.frame, utterances[n].frames)) return cell;
  if (batch.cropped) cell.position += unsigned(band_start(batch, n, cell.frame));
  cell.live = within(cell.position, utterances[n].labels + 1);
  return cell;
}

WRNNT_INLINE Cell locate(const wrnnt_batch& batch, const wrnnt_tile& tile, int row) {
  return locate(batch, tile.cells ? tile.cells[row] : tile.first + row);
}

// For a live cell.
WRNNT_INLINE int slot_of(const wrnnt_batch& batch, const Lattice& lattice, int frame,
                         int position) {
  const int step = batch.rnnt_type == WRNNT_REGULAR ? frame + position : frame;
  if (batch.ring) position = unsigned(position) % unsigned(lattice.width);
  return slot_of(lattice, step, position);
}

}  // namespace wrnnt
