// The fused joint. Threads share out rows, and the compiler vectorises each eight columns.
#include "common/joint.h"

#include "cpu/parallel.h"

using namespace wrnnt;

namespace {

// Calls visit(line, octet) for every octet of the lines, which share the tile's rows among them.
template <typename Visit>
void for_each_item(const wrnnt_batch& batch, const wrnnt_joint& joint, Lines lines, Visit visit) {
  const Offset cost = Offset(joint.rows) * joint.width / lines.count;
  parallel_for(batch.threads, lines.count, cost, [&](Offset begin, Offset end) {
    for (int line = lines.first + int(begin); line < lines.first + end; ++line) {
      for (int octet = 0; octet < joint.width / kOctet; ++octet) visit(line, octet);
    }
  });
}

template <typename Stored>
int hidden(const wrnnt_batch& batch, const wrnnt_joint& shared) {
  parallel_for(batch.threads, shared.rows, 2LL * shared.width, [&](Offset begin, Offset end) {
    const wrnnt_joint joint = shared;  // a copy that the stores below cannot alias
    for (Offset row = begin; row < end; ++row) {
      const Sources sources = sources_of(batch, joint, int(row));
      for (int octet = 0; octet < joint.width / kOctet; ++octet) {
        octet_at<Stored>(joint, joint.hidden, row, octet) = hidden_octet<Stored>(
            joint, summed_states<Stored>(joint, sources, octet), sources.key, octet);
      }
    }
  });
  return WRNNT_OK;
}

template <typename Stored>
int scatter(const wrnnt_batch& batch, const wrnnt_joint& joint) {
  const Reach reach = reach_of(batch, joint);
  for_each_item(batch, joint, encoder_lines(joint, reach),
                [&](int line, int octet) { scatter_frame<Stored>(batch, joint, line, octet); });
  for_each_item(batch, joint, predictor_lines(joint, reach), [&](int line, int octet) {
    scatter_position<Stored>(batch, joint, reach, line, octet);
  });
  return WRNNT_OK;
}

}  // namespace

int wrnnt_joint_select(const wrnnt_batch* batch, int* keep) {
  return with_dtype(batch->dtype, [&](auto stored) {
    parallel_for(batch->threads, batch->cells, 15, [&](Offset begin, Offset end) {
      for (Offset index = begin; index < end; ++index) {
        keep[index] = is_kept<RealOf<decltype(stored)>>(*batch, int(index));
      }
    });
    return int(WRNNT_OK);
  });
}

int wrnnt_joint_hidden(const wrnnt_batch* batch, const wrnnt_joint* joint) {
  return with_dtype(batch->dtype,
                    [&](auto stored) { return hidden<decltype(stored)>(*batch, *joint); });
}

int wrnnt_joint_scatter(const wrnnt_batch* batch, const wrnnt_joint* joint) {
  return with_dtype(batch->dtype,
                    [&](auto stored) { return scatter<decltype(stored)>(*batch, *joint); });
}
