// Each cell's log-probabilities of the blank, of its label, of the rest of the tokens together, and
// of TDT's durations; and the gradient of the logits, given any gradient of those.
//
// The rest has a log-sum-exp of its own, because 1 - p(blank) - p(label) would round to 0 on a
// confident model.
#pragma once

#include "losses/row_job.h"

namespace wrnnt {

// A cell's values. The forward pass saves the two Reals of the rest's RowSum, and then these. For
// HAT it saves the blank's logit, and the label's and the rest's log-probabilities given no blank.
enum { kBlankValue, kLabelValue, kRestValue, kTokenValues };
constexpr int kSavedSum = 2;

WRNNT_INLINE Offset value_count(const Plan& plan) { return kTokenValues + plan.jump_count; }

WRNNT_INLINE int cell_label(const Plan& plan, const Cell& cell) {
  return cell.live ? label_at(plan, plan.utterances[cell.utterance], cell.position) : int(kNoLabel);
}

// What a log-softmax subtracts from each score, after the maximum. A score of +inf makes it NaN.
template <typename Real>
WRNNT_INLINE double log_divisor(RowSum<Real> sum) {
  return sum.maximum < infinity<Real>() ? log_one_plus(sum.rest) : not_a_number<double>();
}

template <typename Real>
struct LogSigmoids {
  Real yes;  // log(sigmoid(x))
  Real no;   // log(1 - sigmoid(x))
};

template <typename Real>
WRNNT_INLINE LogSigmoids<Real> log_sigmoids(Real x) {
  const RowSum<Real> pair = joined<Real>({x, 0}, {0, 0});
  const Real divisor = Real(log_divisor(pair));
  return {(x - pair.maximum) - divisor, -pair.maximum - divisor};
}

template <typename Stored>
struct FindCellArcs {
  using Real = RealOf<Stored>;
  Plan plan;
  wrnnt_objective objective;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset row, Team team) const {
    const RowCell cell = locate_row(plan, objective.logits.rows, row);
    const int blank = plan.scores.blank, label = cell_label(plan, cell);
    const auto tokens = row_part<Stored>(plan, objective.logits, cell.live ? row : 0, false);
    ArcScores<Real> scores = {};
    if (cell.live) scores = arc_scores(tokens.logits, blank, label == blank ? kNoLabel : label);
    const Stored none = narrow<Stored>(-infinity<Real>());
    const RowSum<Real> rest = team.sum_without(tokens.logits, cell.live ? tokens.columns : 0,
                                               ArcColumns<Stored>{blank, label, none, none});
    if (!cell.exists || team.lane != 0) return;

    const Offset count = value_count(plan);
    Real* values = static_cast<Real*>(objective.values) + cell.index * count;
    if (!cell.live) {
      for (int i = 0; i < count; ++i) values[i] = cell.bad ? not_a_number<Real>() : 0;
      return;
    }
    Real* saved = static_cast<Real*>(objective.saved) + cell.index * (kSavedSum + count);
    saved[0] = rest.maximum;
    saved[1] = rest.rest;
    write_tokens(scores, rest, label == blank, values, saved + kSavedSum);
    if (plan.jump_count) {
      write_durations(row_part<Stored>(plan, objective.logits, row, true), values + kTokenValues,
                      saved + kSavedSum + kTokenValues);
    }
  }

  WRNNT_INLINE void write_tokens(ArcScores<Real> scores, RowSum<Real> rest, bool label_is_blank,
                                 Real* values, Real* saved) const {
    RowSum<Real> all = joined<Real>({scores.label, 0}, rest);
    if (!is_hat(plan)) all = joined<Real>({scores.blank, 0}, all);
    const double offset = offset_for(all.maximum), divisor = log_divisor(all);
    Real blank = is_hat(plan) ? scores.blank : Real(scores.blank - offset - divisor);
    Real label = Real(scores.label - offset - divisor);
    Real others = Real(rest.maximum - offset + (log_one_plus(rest.rest) - divisor));
    saved[kBlankValue] = blank;
    saved[kLabelValue] = label;
    saved[kRestValue] = others;
    if (is_hat(plan)) {
      const LogSigmoids<Real> is_blank = log_sigmoids(scores.blank);
      blank = is_blank.yes;
      label += is_blank.no;
      others += is_blank.no;
    }
    values[kBlankValue] = blank;
    values[kLabelValue] = label_is_blank ? blank : label;
    values[kRestValue] = others;
  }

  static WRNNT_INLINE void write_durations(RowPart<Stored> part, Real* values, Real* saved) {
    RowSum<Real> sum = {widen(part.logits[0]), 0};
    for (int i = 1; i < part.columns; ++i) sum = joined<Real>(sum, {widen(part.logits[i]), 0});
    const Real offset = offset_for(sum.maximum), divisor = Real(log_divisor(sum));
    for (int i = 0; i < part.columns; ++i) {
      values[i] = saved[i] = (widen(part.logits[i]) - offset) - divisor;
    }
  }
};

// The gradient of the scores of a log-softmax. The incoming gradient of a log-probability of -inf
// is ignored. If all the others are 0, the result is 0, even for scores of NaN.
template <typename Real>
class LogSoftmaxGradient {
 public:
  WRNNT_INLINE LogSoftmaxGradient(const Real* log_probs, const Real* incoming, int count)
      : log_probs_(log_probs), incoming_(incoming) {
    for (int i = 0; i < count; ++i) {
      total_ += own(i);
      any_ |= own(i) != 0;
    }
    for (int i = 0; i < count; ++i) unlikely_ += is_likely(i) ? 0 : direct(i);
  }

  WRNNT_INLINE Real total() const { return total_; }

  // Where p is near 1, the two terms would cancel. The gradients sum to 0, so the others give it.
  WRNNT_INLINE Real operator[](int i) const {
    return !any_ ? 0 : is_likely(i) ? 0 - unlikely_ : direct(i);
  }

 private:
  WRNNT_INLINE Real own(int i) const {
    return log_probs_[i] == -infinity<Real>() ? 0 : incoming_[i];
  }
  WRNNT_INLINE bool is_likely(int i) const { return log_probs_[i] > Real(-0.25); }
  WRNNT_INLINE Real direct(int i) const { return own(i) - total_ * exponential(log_probs_[i]); }

  const Real* log_probs_;
  const Real* incoming_;
  Real total_ = 0;
  Real unlikely_ = 0;
  bool any_ = false;
};

template <typename Real>
struct TokenGradients {
  Real blank;
  Real label;
  Real rest;  // the sum over the other tokens, which is split by their softmax
};

// What a live cell's backward pass computes from saved values alone, without the logits.
template <typename Real>
struct SavedArcs {
  const Real* saved;
  const Real* incoming;

  WRNNT_INLINE SavedArcs(const Plan& plan, const wrnnt_objective& objective, Offset cell)
      : saved(static_cast<const Real*>(objective.saved) + cell * (kSavedSum + value_count(plan))),
        incoming(static_cast<const Real*>(objective.values) + cell * value_count(plan)) {}

  WRNNT_INLINE RowSum<Real> rest() const { return {saved[0], saved[1]}; }

  WRNNT_INLINE TokenGradients<Real> tokens(const Plan& plan, int label) const {
    const Real* own = saved + kSavedSum;
    const Real log_probs[] = {own[kBlankValue], own[kLabelValue], own[kRestValue]};
    const Real on_blank =
        incoming[kBlankValue] + (label == plan.scores.blank ? incoming[kLabelValue] : 0);
    const Real given[] = {on_blank, incoming[kLabelValue], incoming[kRestValue]};
    if (!is_hat(plan)) {
      const LogSoftmaxGradient<Real> all(log_probs, given, 3);
      return {all[kBlankValue], all[kLabelValue], all[kRestValue]};
    }
    const LogSoftmaxGradient<Real> labels(log_probs + 1, given + 1, 2);
    const LogSigmoids<Real> is_blank = log_sigmoids(log_probs[kBlankValue]);
    const Real choice[] = {is_blank.yes, is_blank.no}, on_choice[] = {on_blank, labels.total()};
    return {LogSoftmaxGradient<Real>(choice, on_choice, 2)[0], labels[0], labels[1]};
  }

  WRNNT_INLINE LogSoftmaxGradient<Real> durations(const Plan& plan) const {
    return {saved + kSavedSum + kTokenValues, incoming + kTokenValues, plan.jump_count};
  }
};

template <typename Stored>
struct CellArcsGradient {
  using Real = RealOf<Stored>;
  Plan plan;
  wrnnt_objective objective;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset row, Team team) const {
    if (row >= objective.logits.rows.count) return;
    const RowCell cell = locate_row(plan, objective.logits.rows, row);
    const auto tokens = row_part<Stored>(plan, objective.logits, row, false);
    const auto durations = row_part<Stored>(plan, objective.logits, row, true);
    clear_padding<Stored>(plan, objective.logits, row, team);
    if (!cell.live) {
      const Stored value = narrow<Stored>(cell.bad ? not_a_number<Real>() : 0);
      team.fill(tokens.gradient, tokens.columns, value);
      for (int i = team.lane; i < durations.columns; i += team.size) durations.gradient[i] = value;
      return;
    }

    const SavedArcs<Real> arcs(plan, objective, cell.index);
    const int blank = plan.scores.blank, label = cell_label(plan, cell);
    const TokenGradients<Real> sums = arcs.tokens(plan, label);
    const RowSum<Real> rest = arcs.rest();
    const ArcColumns<Stored> on_arcs = {blank, label == blank ? kNoLabel : label,
                                        narrow<Stored>(sums.blank), narrow<Stored>(sums.label)};
    team.write_softmax(tokens.logits, tokens.gradient, tokens.columns, offset_for(rest.maximum),
                       sums.rest == 0 ? 0 : sums.rest / (1 + rest.rest), on_arcs);
    if (team.lane >= durations.columns) return;
    const LogSoftmaxGradient<Real> gradients = arcs.durations(plan);
    for (int i = team.lane; i < durations.columns; i += team.size) {
      durations.gradient[i] = narrow<Stored>(gradients[i]);
    }
  }
};

// An item is a cell. Writes the L1 norm of its logits' gradient.
template <typename Real>
struct CellArcsNorms {
  enum { kTeam = kOneThread };
  Plan plan;
  wrnnt_objective objective;
  Real* norms;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const Cell cell = locate(plan, int(item));
    Real norm = 0;
    if (cell.live) {
      const SavedArcs<Real> arcs(plan, objective, item);
      const TokenGradients<Real> sums = arcs.tokens(plan, cell_label(plan, cell));
      norm = magnitude(sums.blank) + magnitude(sums.label) + magnitude(sums.rest);
      const LogSoftmaxGradient<Real> durations = arcs.durations(plan);
      for (int i = 0; i < plan.jump_count; ++i) norm += magnitude(durations[i]);
    }
    norms[item] = norm;
  }
};

}  // namespace wrnnt
