// Chooses the cells that get whole rows of logits: for windows, for bounds, and for the gradient.
//
// A selection is one bit for each cell, in words of 32 positions of a frame. MarkCells sets the
// bits, CountCells and CountBatch take their prefix sums, and ListCells writes the list that tiles
// read. Each sum is over one utterance in a fixed order, so its cells do not depend on the rest of
// the batch.
#pragma once

#include "lattice/jumps.h"
#include "losses/rows.h"

namespace wrnnt {

// ---- Single cells ----

// The RowSum that flags a cell whose arcs are only bounds. A real one's `rest` is never negative.
template <typename Real>
WRNNT_INLINE RowSum<Real> no_row() {
  return {0, -1};
}

// For a cell that is live and reachable.
template <typename Real>
WRNNT_INLINE bool has_row(const Batch<Real>& batch, const Cell& cell) {
  return !(batch.sums && batch.sums[cell.index].rest < 0);
}

// Whether the windows let a path through a live cell.
WRNNT_INLINE bool is_reachable(const Plan& plan, const Cell& cell) {
  if (!plan.windows) return true;
  const Utterance& utterance = plan.utterances[cell.utterance];
  const Window* next = plan.windows + utterance.first_label + cell.position;
  const bool early = cell.position > 0 && cell.frame < next[-1].first;
  const bool late = cell.position < utterance.labels && cell.frame > next->last;
  return !early && !late;
}

// Returns is_reachable. A cell that is not reachable gets no arcs here, and needs no logits.
template <typename Real>
WRNNT_INLINE bool keep_if_reachable(const Batch<Real>& batch, const Cell& cell) {
  if (is_reachable(batch, cell)) return true;
  const int slot = slot_of(batch, cell);
  batch.arcs[slot] = no_arcs<Real>();
  for (int j = 0; j < batch.jump_count; ++j) jump_weight(batch, j, slot) = absent<Real>();
  return false;
}

// Whether the backward pass needs a cell's row.
template <typename Real>
WRNNT_INLINE bool is_occupied(const Batch<Real>& batch, const Cell& cell) {
  const Utterance& utterance = batch.utterances[cell.utterance];
  // Bad lengths leave no cell live, so all of that utterance's cells carry its NaN.
  if (!cell.live) return utterance.frames == 0 && gradient_is_nan(utterance);
  if (utterance.search.is_kept) return is_reachable(batch, cell) && has_row(batch, cell);
  if (gradient_is_nan(utterance)) return true;
  return !is_negligible(batch, cell.utterance, score_occupancy(batch, cell)) &&
         has_row(batch, cell);
}

// The share of the paths that uses a live cell's blank score, and its label score. After a sweep
// for the best path, it is at least (the best path through the cell) / (the best path of all).
template <typename Real>
WRNNT_INLINE Occupancy<Real> path_share(const Batch<Real>& batch, const Cell& cell) {
  if (batch.beta) return score_occupancy(batch, cell);
  const int slot = slot_of(batch, cell);
  const Weight<Real> beta = batch.beta_totals[slot];
  return occupancy(batch.utterances[cell.utterance].total, batch.alpha[slot],
                   WeightPair<Real>{beta.mantissa, 0, beta.exponent, 0});
}

// ---- Selections ----

constexpr int kWordCells = 32;

struct alignas(8) SelectedWord {
  unsigned bits;
  unsigned before;  // MarkCells: the candidates' bits; ListCells: earlier selected cells
};

WRNNT_INLINE int count_bits(unsigned x) {
  x -= x >> 1 & 0x55555555u;
  x = (x & 0x33333333u) + (x >> 2 & 0x33333333u);
  return ((x + (x >> 4)) & 0x0f0f0f0fu) * 0x01010101u >> 24;
}

// The index of a frame's first word.
WRNNT_INLINE Offset first_word(const Plan& plan, int n, int frame) {
  const unsigned words = (unsigned(plan.layout.positions) + kWordCells - 1) / kWordCells;
  return Offset(n * plan.layout.frames + frame) * words;
}

// Sums over a frame, an utterance or the batch.
struct Tally {
  int selected;
  int candidates;   // cells that the rule could select
  int before;       // selected cells before it: in its utterance, or for an utterance in the batch
  int selects_all;  // whether an utterance gets all its candidates
  double bounded;   // the occupancy of the cells that have only bounds
  double penalty;   // what sigma and the delay penalty add to the cost
};

// What a selection's jobs share. Where an item is a frame, it is one of the padded batch.
struct Selector {
  wrnnt_selection selection;

  WRNNT_INLINE Tally& batch_tally() const { return *static_cast<Tally*>(selection.tallies); }
  WRNNT_INLINE Tally& tally(int n) const { return (&batch_tally())[1 + n]; }

  WRNNT_INLINE Tally& tally(const Plan& plan, int n, int frame) const {
    return (&tally(n))[plan.layout.utterances - n + Offset(n) * plan.layout.frames + frame];
  }

  WRNNT_INLINE SelectedWord* words(const Plan& plan, int n, int frame) const {
    return static_cast<SelectedWord*>(selection.words) + first_word(plan, n, frame);
  }
};

WRNNT_INLINE Cell first_cell_of_frame(const Plan& plan, Offset item) {
  const unsigned frames = plan.layout.frames;
  return cell_of(plan, unsigned(item) / frames, unsigned(item) % frames, 0);
}

// An item is a frame.
template <typename Real>
struct MarkCells {
  enum { kTeam = kWarp };
  Batch<Real> batch;
  Selector selector;

  struct Mark {
    bool selected;
    bool candidate;
  };

  WRNNT_INLINE Mark mark(const Cell& cell) const {
    const wrnnt_selection& selection = selector.selection;
    if (selection.rule == WRNNT_REACHABLE) return {keep_if_reachable(batch, cell), false};
    if (selection.rule == WRNNT_OCCUPIED) return {is_occupied(batch, cell), false};
    if (selection.rule == WRNNT_MARKED) return {selection.marks[cell.index] != 0, false};
    const Search& search = batch.utterances[cell.utterance].search;
    const bool candidate = is_reachable(batch, cell) && !has_row(batch, cell);
    if (search.needs_all_rows) return {candidate, candidate};
    const Occupancy<Real> share = path_share(batch, cell);
    return {candidate && share.blank + share.label > Real(search.threshold), candidate};
  }

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const Cell start = first_cell_of_frame(batch, item);
    if (!start.live) return;
    const int n = start.utterance, positions = batch.utterances[n].labels + 1;
    const bool has_none =
        selector.selection.rule == WRNNT_UNPROVEN && batch.utterances[n].search.is_proven;
    SelectedWord* word = selector.words(batch, n, start.frame);
    int selected = 0, candidates = 0;
    for (int first = 0; first < positions; first += kWordCells, ++word) {
      SelectedWord bits = {0, 0};
      if (!has_none) {
        for (int bit = team.lane; bit < lesser(kWordCells, positions - first); bit += Team::kSize) {
          const Mark own = mark(cell_of(batch, n, start.frame, first + bit));
          bits.bits |= unsigned(own.selected) << bit;
          bits.before |= unsigned(own.candidate) << bit;
        }
        bits = {unsigned(team.sum(int(bits.bits))), unsigned(team.sum(int(bits.before)))};
      }
      if (team.lane == 0) *word = bits;
      selected += count_bits(bits.bits);
      candidates += count_bits(bits.before);
    }
    if (team.lane != 0) return;
    selector.tally(batch, n, start.frame).selected = selected;
    selector.tally(batch, n, start.frame).candidates = candidates;
  }
};

// If a round has to add cells all along an utterance, and not just in one passage, it counts as
// this many. A fresh model then soon gets all its rows.
constexpr int kRoundsIfEverywhere = 16;

// Whether to give an utterance its remaining rows, as its bounds are too loose to save time.
// `frames` is how many have a selected cell.
WRNNT_INLINE bool gives_up(const wrnnt_selection& selection, const Utterance& utterance,
                           int selected, int candidates, int frames) {
  const Search& search = utterance.search;
  if (search.needs_all_rows || selected >= candidates - selected) return true;
  // With loose bounds, each round adds few cells. Stop when the rounds have cost as much as the
  // other rows would.
  const double cells = double(utterance.frames) * (utterance.labels + 1);
  const double spent = search.rounds * (selection.round_cost + selection.cell_cost * cells);
  const bool is_everywhere = frames > 0.75 * utterance.frames;
  return search.is_loose &&
         spent * (is_everywhere ? kRoundsIfEverywhere : 1) >= candidates - selected;
}

// An item is an utterance.
struct CountCells {
  enum { kTeam = kWarp };
  Plan plan;
  Selector selector;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const int n = int(item);
    Utterance& utterance = plan.utterances[n];
    const bool searches = selector.selection.rule == WRNNT_UNPROVEN && !utterance.search.is_proven;
    bool all = false;
    if (searches) {
      int selected = 0, candidates = 0, frames = 0;
      for (int frame = team.lane; frame < utterance.frames; frame += Team::kSize) {
        const Tally& tally = selector.tally(plan, n, frame);
        selected += tally.selected;
        candidates += tally.candidates;
        frames += tally.selected > 0;
      }
      selected = team.sum(selected), candidates = team.sum(candidates), frames = team.sum(frames);
      all = gives_up(selector.selection, utterance, selected, candidates, frames);
    }
    int total = 0;
    for (int first = 0; first < utterance.frames; first += Team::kSize) {
      const int frame = first + team.lane;
      Tally* tally = frame < utterance.frames ? &selector.tally(plan, n, frame) : nullptr;
      const int own = !tally ? 0 : all ? tally->candidates : tally->selected;
      const int before = total + team.sum_before(own);
      if (tally) tally->before = before;
      total += team.sum(own);
    }
    if (team.lane != 0) return;
    selector.tally(n).selected = total;
    selector.tally(n).selects_all = all;
    if (!searches) return;
    utterance.search.has_all_rows = all;
    ++utterance.search.rounds;
  }
};

// The one item is the batch.
struct CountBatch {
  enum { kTeam = kWarp };
  Selector selector;
  Offset utterances;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset, Team team) const {
    int total = 0;
    for (int first = 0; first < utterances; first += Team::kSize) {
      const int n = first + team.lane, own = n < utterances ? selector.tally(n).selected : 0;
      const int before = total + team.sum_before(own);
      if (n < utterances) selector.tally(n).before = before;
      total += team.sum(own);
    }
    if (team.lane == 0) selector.batch_tally().selected = total;
  }
};

// An item is a frame.
struct ListCells {
  enum { kTeam = kWarp };
  Plan plan;
  Selector selector;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const Cell start = first_cell_of_frame(plan, item);
    if (!start.live) return;
    const wrnnt_selection& selection = selector.selection;
    const int n = start.utterance, positions = plan.utterances[n].labels + 1;
    const bool is_forward = selection.rule == WRNNT_REACHABLE || selection.rule == WRNNT_UNPROVEN;
    if (is_forward && start.frame == 0 && team.lane == 0) {
      plan.utterances[n].search.is_kept = selection.is_kept;
    }
    const Tally utterance = selector.tally(n);
    int before = utterance.before + selector.tally(plan, n, start.frame).before;
    SelectedWord* words = selector.words(plan, n, start.frame);
    // Each lane lists the cells of one word.
    for (int first = 0; first * kWordCells < positions; first += Team::kSize) {
      const int word = first + team.lane;
      const bool exists = word * kWordCells < positions;
      unsigned bits = !exists ? 0 : utterance.selects_all ? words[word].before : words[word].bits;
      const int count = count_bits(bits);
      int row = before + team.sum_before(count);
      before += team.sum(count);
      if (exists) words[word] = {bits, unsigned(row)};
      for (; bits; bits &= bits - 1) {
        selection.cells[row++] = start.index + word * kWordCells + count_bits(~bits & (bits - 1));
      }
    }
  }
};

}  // namespace wrnnt
