// Layout and stage 2. Threads share out the utterances and their two directions. The columns of a
// step do not depend on each other, so the processor overlaps them.
#include "common/layout.h"
#include "common/storage.h"
#include "cpu/parallel.h"

using namespace wrnnt;

namespace {

template <typename Real>
int prepare(const wrnnt_batch& batch) {
  Extent all = {0, 0}, before = {0, 0};
  for (int n = 0; n < batch.utterances; ++n) all = all + extent_of(batch, n);
  for (int n = 0; n < batch.utterances; ++n) {
    const Utterance utterance = lay_out(batch, n, before, adds_up(batch, all));
    bool bad_label = false;
    for (int position = 0; position < utterance.labels; ++position) {
      bad_label |= label_at(batch, utterance, position) == kNoLabel;
    }
    record<Real>(batch, n, utterance, bad_label);
    before = before + extent_of(batch, n);
  }
  return WRNNT_OK;
}

// The columns that have a slot at one step.
struct Step {
  int first;
  int end;
  int slots;  // the slot of column 0

  Step(const Lattice& lattice, int step)
      : first(greater(skew(lattice) * (step - lattice.rows + 1), 0)),
        end(skew(lattice) ? lesser(step + 1, lattice.width) : lattice.width),
        slots(slot_of(lattice, step, 0)) {}

  bool has(int column) const { return column >= first && column < end; }
};

// Returns the weight of all paths.
template <typename Real>
Weight<Real> sweep_forward(const Lattice lattice, const State<Real> state, bool& overflow) {
  const auto arriving = [&](const Step& from, int column) {
    const int left = column == 0 && lattice.topology == kRing ? lattice.width - 1 : column - 1;
    Weight<Real> blank = absent<Real>(), label = absent<Real>();
    if (from.has(column)) {
      blank = times(state.reaching[from.slots + column], state.arcs[from.slots + column].blank);
    }
    if (from.has(left)) {
      label = times(state.reaching[from.slots + left], state.arcs[from.slots + left].label);
    }
    const Weight<Real> sum = total(aligned(blank, label));
    overflow |= sum.exponent == kRange;
    return sum;
  };
  Step from(lattice, 0);
  for (int column = from.first; column < from.end; ++column) {
    state.reaching[from.slots + column] = column == 0 ? unit<Real>() : absent<Real>();
  }
  for (int step = 1; step < steps(lattice); ++step) {
    const Step to(lattice, step);
    for (int column = to.first; column < to.end; ++column) {
      state.reaching[to.slots + column] = arriving(from, column);
    }
    from = to;
  }
  return arriving(from, lattice.end_column);
}

template <typename Real>
void sweep_backward(const Lattice lattice, const State<Real> state, bool& overflow) {
  const int last = steps(lattice) - 1;
  Step to(lattice, last);
  for (int step = last; step >= 0; --step) {
    const auto leaving = [&](int column) {
      if (step == last) return column == lattice.end_column ? unit<Real>() : absent<Real>();
      if (!to.has(column)) return absent<Real>();
      const Weight<Real> sum = total(state.onward[to.slots + column]);
      overflow |= sum.exponent == kRange;
      return sum;
    };
    const Step from(lattice, step);
    Weight<Real> ahead = leaving(from.first);
    for (int column = from.first; column < from.end; ++column) {
      const bool wraps = column + 1 == lattice.width && lattice.topology == kRing;
      const Weight<Real> right = leaving(wraps ? 0 : column + 1);
      const Arcs<Real> arcs = state.arcs[from.slots + column];
      state.onward[from.slots + column] =
          aligned(times(ahead, arcs.blank), times(right, arcs.label));
      ahead = right;
    }
    to = from;
  }
}

template <typename Real>
int sweep(const wrnnt_batch& batch) {
  if (batch.utterances == 0) return WRNNT_OK;
  const State<Real> state = state_of<Real>(batch);
  const Offset directions = batch.for_gradient ? 2 : 1;
  const Offset cost = 4LL * batch.slots / batch.utterances;
  parallel_for(batch.threads, batch.utterances * directions, cost, [&](Offset begin, Offset end) {
    for (Offset job = begin; job < end; ++job) {
      const Offset n = job / directions;
      Lattice& lattice = state.utterances[n].lattice;
      bool failed = lattice.poisoned;
      if (job % directions) {
        if (!failed) sweep_backward(lattice, state, failed);
        lattice.backward_overflow = failed;
      } else {
        const Weight<Real> paths = failed ? absent<Real>() : sweep_forward(lattice, state, failed);
        static_cast<Real*>(batch.costs)[n] =
            conclude(lattice, paths, failed, batch.zero_infinity, batch.negligible);
      }
    }
  });
  return WRNNT_OK;
}

}  // namespace

int wrnnt_abi_version(void) { return WRNNT_ABI_VERSION; }

const char* wrnnt_status_text(int status) {
  return status == WRNNT_OK          ? "no error"
         : status == WRNNT_BAD_DTYPE ? "unknown dtype"
                                     : "unknown error";
}

int wrnnt_probe(int) { return WRNNT_OK; }

int wrnnt_prepare(const wrnnt_batch* batch) {
  return with_dtype(batch->dtype,
                    [&](auto stored) { return prepare<RealOf<decltype(stored)>>(*batch); });
}

int wrnnt_sweep(const wrnnt_batch* batch) {
  return with_dtype(batch->dtype,
                    [&](auto stored) { return sweep<RealOf<decltype(stored)>>(*batch); });
}
