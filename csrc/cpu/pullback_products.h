// The witness and the gradients in product form, for a strip of owners. common/pullback_forms.h has
// the formulas. The layout's panels serve both products: across the coordinates for the
// coefficients, and across the sources to apply them.
#pragma once

#include <optional>

#include "common/pullback_forms.h"
#include "cpu/pullback.h"

namespace stein::STEIN_TARGET {

template <class T, class Form>
class ProductPullback {
  using Layout = typename Form::Layout;
  using Judge = TileTrust<Form, T>;
  using V = Pack<T, 1>;
  using Tile = Strip<T>[kTileSources];
  static constexpr int kPanel = Panels<T, Layout>::kPanel;

 public:
  static Index scratch_bytes(Index d) { return Form::kVectors * d * Index(sizeof(Strip<T>)); }

  ProductPullback(const Task& task, Address scratch)
      : task_(task),
        d_(task.problem.d),
        pair_(task),
        trust_(trust_for<T>(task.problem, 1)),
        sums_(as<Strip<T>>(scratch)) {}

  void clear() {
    std::memset(static_cast<void*>(sums_), 0, scratch_bytes(d_));
    std::memset(static_cast<void*>(totals_), 0, sizeof(totals_));
  }

  // Returns a bit for each vector of owners that is left to the differences.
  unsigned take(Index first_source, int count) {
    Tile products[Layout::kProducts], coefficients[Form::kCoefficients];
    for (int f = 0; f < Layout::kProducts; ++f) {
      if (Form::uses(f)) pair_.multiply(f, first_source, products[f]);
    }
    unsigned untrusted = 0;
    std::memset(static_cast<void*>(coefficients), 0,
                task_.owners < Strip<T>::kSize ? sizeof(coefficients) : 0);
    for (int vector = 0; vector * V::kSize < task_.owners; ++vector) {
      V weights[kTileSources];
      load_weights(task_, vector, first_source, count, weights);
      with_profile<true, Form::kWithOthers>(
          task_.problem.profile, task_.problem.beta, [&](auto phi) {
            if (find_coefficients(phi, vector, first_source, products, weights, coefficients))
              return;
            untrusted |= 1u << vector;
            for (Tile& tile : coefficients) {
              for (Strip<T>& each : tile) each.part[vector] = Vector<T>{};
            }
          });
    }
    if (untrusted + 1 < 1u << ceil_div(task_.owners, V::kSize)) apply(first_source, coefficients);
    return untrusted;
  }

  void deposit() const {
    for (int vector = 0; vector * V::kSize < task_.owners; ++vector) {
      const Rows<T> rows(task_, vector, Form::Pull::rows(d_));
      const T* image =
          pair_.owners.feature(Layout::kImageTerm, task_.first_owner + vector * V::kSize);
      for (Index k = 0; k < d_; ++k) {
        V sums[Form::kVectors], vectors[Form::kVectors];
        for (int v = 0; v < Form::kVectors; ++v) sums[v] = part(sums_[v * d_ + k], vector);
        Form::vectors(V::load(image + k * kPanel), sums, totals_[vector], vectors);
        for (int v = 0; v < Form::kVectors; ++v) rows.add(v * d_ + k, vectors[v]);
      }
      for (int i = 0; i < Form::Pull::kScalars; ++i) {
        rows.add(Form::kVectors * d_ + i, Form::scalar(i, totals_[vector]));
      }
    }
  }

 private:
  STEIN_INLINE static V part(const Strip<T>& strip, int vector) {
    return V::generate([&](int) { return strip.part[vector]; });
  }

  template <class Phi>
  __attribute__((noinline)) STEIN_FLATTEN bool find_coefficients(Phi phi, int vector,
                                                                 Index first_source,
                                                                 const Tile* products,
                                                                 const V* weights,
                                                                 Tile* __restrict out) {
    const Index first_owner = task_.first_owner + vector * V::kSize, padded = pair_.sources.padded;
    const T* terms = pair_.sources.terms + first_source;
    V owner[Layout::kTerms];
    for (int f = 0; f < Layout::kTerms; ++f) {
      owner[f] = V::load(pair_.owners.terms + f * pair_.owners.padded + first_owner);
    }
    const auto for_each_source = [&](auto visit) {
      for (int j = 0; j < kTileSources; ++j) {
        V dots[Layout::kProducts], source[Layout::kTerms];
        STEIN_UNROLL
        for (int f = 0; f < Layout::kProducts; ++f) {
          dots[f] = Form::uses(f) ? part(products[f][j], vector) : V(0);
        }
        STEIN_UNROLL
        for (int f = 0; f < Layout::kTerms; ++f) source[f] = V::splat(terms[f * padded + j]);
        visit(j, &dots[0], &source[0]);
      }
    };
    if (trust_.suspects(pair_.owners.norm(first_owner, V::kSize),
                        pair_.sources.norm(first_source, kTileSources))) {
      V worst(0);
      for_each_source([&](int j, const V* dots, const V* source) {
        const V excess = Judge::excess(phi, trust_, dots, owner, source);
        worst =
            Math<V>::max(worst, Math<V>::if_greater(Math<V>::abs(weights[j]), V(0), excess, V(0)));
      });
      if (any_positive(worst)) return false;
    }
    const V reach = Judge::reach(owner);
    V totals[Form::kTotals], margins[Form::kVectors];
    for (V& total : totals) total = V(0);
    for (V& margin : margins) margin = V(0);
    for_each_source([&](int j, const V* dots, const V* source) {
      V values[Form::kCoefficients];
      Form::coefficients(phi, dots, owner, source, weights[j], values, totals);
      Judge::add_margins(dots, owner, source, reach, values, margins);
      STEIN_UNROLL
      for (int c = 0; c < Form::kCoefficients; ++c) out[c][j].part[vector] = values[c].part[0];
    });
    for (const V& margin : margins) {
      if (any_positive(-margin) && sum_of_lanes(margin) < 0) return false;
    }
    for (int i = 0; i < Form::kTotals; ++i) totals_[vector][i] = totals_[vector][i] + totals[i];
    return true;
  }

  __attribute__((noinline)) STEIN_FLATTEN void apply(Index first_source,
                                                     const Tile* coefficients) const {
    Index k = 0;
    for (; k + kBlockRows <= d_; k += kBlockRows) apply<kBlockRows>(first_source, k, coefficients);
    for (; k + 2 <= d_; k += 2) apply<2>(first_source, k, coefficients);
    if (k < d_) apply<1>(first_source, k, coefficients);
  }

  template <int kRows>
  STEIN_INLINE void apply(Index first_source, Index k, const Tile* coefficients) const {
    for (int v = 0; v < Form::kVectors; ++v) {
      Strip<T> sums[kRows];
      STEIN_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r] = Strip<T>(0);
      for (int c = 0; c < Form::kCoefficients; ++c) {
        if (Form::vector_of(c) != v) continue;
        const T* panel = pair_.sources.feature(Form::feature_of(c), first_source) + k * kPanel;
        for (int first = 0; first < kTileSources; first += kPanel, panel += d_ * kPanel) {
          for (int j = 0; j < kPanel; ++j) {
            const Strip<T> right = coefficients[c][first + j];
            STEIN_UNROLL
            for (int r = 0; r < kRows; ++r) {
              sums[r] = sums[r] + Strip<T>::splat(panel[r * kPanel + j]) * right;
            }
          }
        }
      }
      Strip<T>* rows = sums_ + v * d_ + k;
      STEIN_UNROLL
      for (int r = 0; r < kRows; ++r) rows[r] = rows[r] + sums[r];
    }
  }

  const Task& task_;
  Index d_;
  PanelPair<T, Layout> pair_;
  Trust<T> trust_;
  Strip<T>* sums_;  // [vector][coordinate]
  V totals_[kBlockVectors][Form::kTotals];
};

template <class T>
Index pullback_bytes(const Problem& problem, const Job& job) {
  return with_form(problem, job, [&](auto form) {
    using Form = decltype(form);
    return DirectPullback<T, typename Form::Pull>::scratch_bytes(problem.d) +
           ProductPullback<T, Form>::scratch_bytes(problem.d);
  });
}

// By products where they can be trusted, and else by differences.
template <class T, class Form>
void pull_back(const Task& task, Address scratch) {
  constexpr Index kFlushSources = 1024;  // bounds the length of sums in T
  using Direct = DirectPullback<T, typename Form::Pull>;
  const Problem& problem = task.problem;
  Direct direct(task, Panels<T, typename Form::Layout>(problem, Side::owners, task.item).exact,
                Panels<T, typename Form::Layout>(problem, Side::sources, task.item).exact, scratch);
  std::optional<ProductPullback<T, Form>> products;
  if (has_product_form(problem, task.job) && trust_for<T>(problem, 1).norm > 0) {
    products.emplace(task, scratch + Direct::scratch_bytes(problem.d));
  }
  for (Index begin = task.sources.begin; begin < task.sources.end; begin += kFlushSources) {
    const Index end = lesser(begin + kFlushSources, task.sources.end);
    if (products) products->clear();
    for (Index first = begin; first < end; first += kTileSources) {
      const int count = int(lesser<Index>(kTileSources, end - first));
      direct.take(products ? products->take(first, count) : ~0u, first, count);
    }
    if (products) products->deposit();
    direct.deposit();
  }
}

}  // namespace stein::STEIN_TARGET
