// Usage: one_loss FRAMES LABELS VOCABULARY < logits and labels > cost and gradient, all in binary.
// It drives the CPU library where no Python is to hand.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "warp_rnnt.h"

int main(int, char** argv) {
  const int frames = atoi(argv[1]), count = atoi(argv[2]), vocabulary = atoi(argv[3]);
  const int cells = frames * (count + 1);
  std::vector<float> logits(cells * vocabulary), gradient(logits.size());
  std::vector<float> state(64 * cells), arcs(64 * cells);  // more than enough
  std::vector<int> labels(count);
  if (fread(logits.data(), sizeof(float), logits.size(), stdin) != logits.size()) return 1;
  if (fread(labels.data(), sizeof(int), labels.size(), stdin) != labels.size()) return 1;
  float cost = 0, incoming = 1;

  wrnnt_batch batch = {};
  batch.labels = labels.data();
  batch.frames_lengths = &frames;
  batch.labels_lengths = &count;
  batch.state = state.data();
  batch.arcs = arcs.data();
  batch.costs = &cost;
  batch.threads = 2;
  batch.dtype = WRNNT_FLOAT32;
  batch.utterances = 1;
  batch.cells = batch.slots = cells;
  batch.frames = frames;
  batch.max_labels = count;
  batch.width = count + 1;
  batch.vocabulary = vocabulary;
  batch.from_logits = batch.for_gradient = 1;

  wrnnt_tile tile = {};
  tile.scores = logits.data();
  tile.gradient = gradient.data();
  tile.incoming = &incoming;
  tile.rows = cells;
  tile.columns = vocabulary;

  if (wrnnt_prepare(&batch) || wrnnt_weigh(&batch, &tile) || wrnnt_sweep(&batch) ||
      wrnnt_gradient(&batch, &tile)) {
    return 2;
  }
  fwrite(&cost, sizeof(float), 1, stdout);
  fwrite(gradient.data(), sizeof(float), gradient.size(), stdout);
}
