// From a model's rope_parameters to frequencies, in float64.

#include "rope/spectrum.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "core/checks.h"

namespace sparsetile::rope {
namespace {

constexpr Checks kCheck("Rope");
constexpr double kTurn = 2 * std::numbers::pi;
/// Factors lie between this and its reciprocal, which keeps all that follows from them finite.
constexpr double kLargestFactor = 1e9;

class Builder {
 public:
  Builder(std::int64_t head_dim, const RopeParameters& parameters, const RopeOptions& options)
      : given_(parameters), options_(options) {
    if (head_dim < 2) kCheck.fail("head_dim is {}, expected at least 2", head_dim);
    if (head_dim > std::int64_t{2} * kMaxPairs) {
      kCheck.fail<Unsupported>("head_dim is {}, expected at most {}", head_dim, 2 * kMaxPairs);
    }
    const double share = given_.partial_rotary_factor;
    if (!(share > 0 && share <= 1)) {
      kCheck.fail("partial_rotary_factor is {}, expected above 0 and at most 1", share);
    }
    const int rotated = static_cast<int>(static_cast<double>(head_dim) * share);
    if (rotated == 0 || rotated % 2 != 0) {
      kCheck.fail("{} of a head's {} numbers would be rotated, expected one or more whole pairs",
                  rotated, head_dim);
    }
    if (!(given_.rope_theta > 1 && std::isfinite(given_.rope_theta))) {
      kCheck.fail("rope_theta is {}, expected a finite number above 1", given_.rope_theta);
    }
    spectrum_.pairing = {rotated / 2, 1, options.interleaved};
    turns_ = std::span(spectrum_.turns).first(rotated / 2);
    for (int i = 0; i < pairs(); ++i) {
      turns_[i] = std::pow(given_.rope_theta, -static_cast<double>(i) / pairs()) / kTurn;
    }
  }

  Spectrum build() {
    const std::string& type = given_.rope_type;
    if (type == "linear") {
      const double factor = needed("factor", given_.factor);
      for (double& turns : turns_) turns /= factor;
    } else if (type == "dynamic") {
      spectrum_.stretch = Stretch::kDynamic;
      spectrum_.factor = needed("factor", given_.factor);
      spectrum_.threshold = model_length();
    } else if (type == "llama3") {
      scale_as_llama3();
    } else if (type == "yarn") {
      scale_as_yarn();
    } else if (type == "longrope") {
      scale_as_longrope();
    } else if (type != "default") {
      kCheck.fail("rope_type is '{}', expected default, linear, dynamic, llama3, yarn or longrope",
                  type);
    }
    return spectrum_;
  }

 private:
  int pairs() const { return spectrum_.pairing.pairs; }

  double needed(std::string_view name, std::optional<double> value) const {
    if (!value) kCheck.fail("{} is not given, expected it for '{}'", name, given_.rope_type);
    if (!(*value >= 1 / kLargestFactor && *value <= kLargestFactor)) {
      kCheck.fail("{} is {}, expected from {} to {}", name, *value, 1 / kLargestFactor,
                  kLargestFactor);
    }
    return *value;
  }

  /// As in transformers, 0 stands for the default too.
  double or_default(std::string_view name, std::optional<double> value, double otherwise) const {
    return value.value_or(0) == 0 ? otherwise : needed(name, value);
  }

  std::int64_t length(std::string_view name, std::optional<std::int64_t> value) const {
    if (!value) kCheck.fail("{} is not given, expected it for '{}'", name, given_.rope_type);
    if (*value < 2) kCheck.fail("{} is {}, expected at least 2", name, *value);
    return *value;
  }

  std::int64_t model_length() const {
    return length("max_position_embeddings", options_.max_position_embeddings);
  }

  std::int64_t trained_length() const {
    const std::optional<std::int64_t> given = given_.original_max_position_embeddings;
    return length("original_max_position_embeddings",
                  given ? given : options_.max_position_embeddings);
  }

  /// How many times longer than in training sequences may be.
  double extension() const {
    if (given_.factor || !options_.max_position_embeddings) return needed("factor", given_.factor);
    return static_cast<double>(model_length()) / static_cast<double>(trained_length());
  }

  /// `kept` is the share of the frequency that stays as it was trained.
  static double blend(double turns, double factor, double kept) {
    kept = std::clamp(kept, 0.0, 1.0);
    return turns * (kept + (1 - kept) / factor);
  }

  void set_magnitude(double otherwise) {
    spectrum_.pairing.magnitude = static_cast<float>(
        given_.attention_factor ? needed("attention_factor", given_.attention_factor) : otherwise);
  }

  void scale_as_llama3() {
    const double factor = needed("factor", given_.factor);
    const double low = needed("low_freq_factor", given_.low_freq_factor);
    const double high = needed("high_freq_factor", given_.high_freq_factor);
    if (high < low) {
      kCheck.fail("high_freq_factor is {}, expected at least low_freq_factor, {}", high, low);
    }
    const auto trained = static_cast<double>(trained_length());
    for (double& turns : turns_) {
      const double periods = turns * trained;
      turns = blend(turns, factor, periods >= high ? 1 : (periods - low) / (high - low));
    }
  }

  void scale_as_yarn() {
    const double factor = extension();
    const auto trained = static_cast<double>(trained_length());
    // The pair that turns this often over the trained length.
    const auto pair_with = [&](double periods) {
      return pairs() * std::log(trained / (periods * kTurn)) / std::log(given_.rope_theta);
    };
    double first = pair_with(or_default("beta_fast", given_.beta_fast, 32));
    double last = pair_with(or_default("beta_slow", given_.beta_slow, 1));
    first = std::max(given_.truncate ? std::floor(first) : first, 0.0);
    last = std::min(given_.truncate ? std::ceil(last) : last, 2.0 * pairs() - 1);
    const double ramp = last == first ? 0.001 : last - first;
    for (int i = 0; i < pairs(); ++i) turns_[i] = blend(turns_[i], factor, 1 - (i - first) / ramp);

    const auto magnitude = [&](double weight) {
      return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
    };
    const double above = or_default("mscale", given_.mscale, 0);
    const double below = or_default("mscale_all_dim", given_.mscale_all_dim, 0);
    set_magnitude(above != 0 && below != 0 ? magnitude(above) / magnitude(below) : magnitude(1));
  }

  void scale_as_longrope() {
    if (2 * pairs() > kMaxPairs) {
      kCheck.fail<Unsupported>("'longrope' rotates {} numbers, expected at most {}", 2 * pairs(),
                               kMaxPairs);
    }
    spectrum_.stretch = Stretch::kSecondSet;
    spectrum_.threshold = trained_length();
    const auto divide = [&](std::string_view name, const std::vector<double>& factors, int at) {
      if (std::ssize(factors) != pairs()) {
        kCheck.fail("{} has {} numbers, expected {}, one a pair", name, factors.size(), pairs());
      }
      for (int i = 0; i < pairs(); ++i) {
        spectrum_.turns[at + i] = turns_[i] / needed(name, factors[i]);
      }
    };
    divide("long_factor", given_.long_factor, pairs());
    divide("short_factor", given_.short_factor, 0);
    const double factor = given_.attention_factor ? 1 : std::max(extension(), 1.0);
    set_magnitude(
        std::sqrt(1 + std::log(factor) / std::log(static_cast<double>(spectrum_.threshold))));
  }

  const RopeParameters& given_;
  const RopeOptions& options_;
  Spectrum spectrum_{};
  std::span<double> turns_;
};

}  // namespace

Spectrum make_spectrum(std::int64_t head_dim, const RopeParameters& parameters,
                       const RopeOptions& options) {
  return Builder(head_dim, parameters, options).build();
}

}  // namespace sparsetile::rope
