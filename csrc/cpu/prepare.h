// Makes the plan, on one thread.
#pragma once

#include "cpu/parallel.h"
#include "lattice/prepare.h"

namespace wrnnt {

inline int prepare(Cpu, const Plan& plan, const wrnnt_indices& indices, int* faults) {
  Extent all = {0, 0}, before = {0, 0};
  for (int n = 0; n < plan.layout.utterances; ++n) all = all + extent_of(indices, n);
  for (int n = 0; n < plan.layout.utterances; ++n) {
    const Utterance utterance = lay_out(plan, indices, n, before, adds_up(plan, all));
    bool bad_label = false;
    for (int position = 0; position < utterance.labels; ++position) {
      bad_label |= !copy_label(plan, indices.labels, utterance.first_label + position);
    }
    record(plan, n, utterance, bad_label, faults);
    before = before + extent_of(indices, n);
  }
  return WRNNT_OK;
}

}  // namespace wrnnt
