#include "engine/variant_store.hpp"

#include <utility>

#include "support/error.hpp"

namespace castiron {
namespace {

constexpr size_t variant_limit = 64;

std::optional<Match> try_variant(const VariantPtr& variant, Data inputs, const Reader& read) {
  std::optional<Binding> binding = variant->signature.bind(inputs, read);
  if (!binding || !variant->assumptions.admit(*binding)) return std::nullopt;
  return Match{variant, std::move(inputs), std::move(*binding)};
}

}  // namespace

std::vector<Array> Match::arrays() const {
  std::vector<Array> arrays;
  for (size_t i = 0; i < inputs.size(); ++i)
    arrays.push_back(variant->reads[i] ? inputs[i]->array : Array{nullptr, DType::Bool, {0}});
  return arrays;
}

VariantStore::VariantStore(Compiler& compiler) : compiler_(compiler), model_(&shelf_of(compiler.model())) {}

VariantStore::Shelf& VariantStore::shelf_of(const Routine& routine) {
  const std::lock_guard lock(mutex_);
  const auto found = shelves_.find(routine.get());
  if (found != shelves_.end() && !found->second.routine.expired()) return found->second;
  // A routine that a converter made goes when the last variant that calls it does.
  std::erase_if(shelves_, [](const auto& entry) { return entry.second.routine.expired(); });
  return shelves_[routine.get()] = {routine, parameter_names(*routine), last_reads(*routine), {}};
}

VariantStore::Variants VariantStore::variants_at(const Shelf& shelf, const Cursor& cursor) const {
  static const auto none = std::make_shared<const std::vector<VariantPtr>>();
  const std::lock_guard lock(mutex_);
  const auto found = shelf.stages.find(cursor);
  return found == shelf.stages.end() ? none : found->second;
}

void VariantStore::add(Shelf& shelf, const Cursor& cursor, VariantPtr variant, bool& has_counted) {
  const Variants before = variants_at(shelf, cursor);
  auto grown = std::make_shared<std::vector<VariantPtr>>(*before);
  if (grown->size() == variant_limit) grown->erase(grown->begin() + 1);
  grown->push_back(std::move(variant));
  const std::lock_guard lock(mutex_);
  shelf.stages[cursor] = std::move(grown);
  if (!std::exchange(has_counted, true)) ++compilations_;
}

std::optional<Data> VariantStore::compile_ahead() {
  const std::lock_guard lock(compile_mutex_);
  bool has_counted = false;
  return compiler_.rehearse([&](const Cursor& cursor, Imported stage) {
    add(*model_, cursor, compiler_.compile(std::move(stage)), has_counted);
  });
}

std::optional<Match> VariantStore::match_whole(const Data& inputs, const Reader& read) const {
  const Variants known = variants_at(*model_, {});
  for (const VariantPtr& variant : *known) {
    if (!variant->is_whole) continue;
    if (auto match = try_variant(variant, inputs, read)) return match;
  }
  return std::nullopt;
}

std::optional<Match> VariantStore::find(const Shelf& shelf, const Environment& environment,
                                        const Reader& read) const {
  const Variants known = variants_at(shelf, environment.cursor);
  for (const VariantPtr& variant : *known) {
    Data inputs;
    for (const Place& place : variant->signature.places()) {
      if (const DatumPtr* datum = environment.find(place)) inputs.push_back(*datum);
    }
    if (auto match = try_variant(variant, std::move(inputs), read)) return match;
  }
  return std::nullopt;
}

Match VariantStore::match(Shelf& shelf, const Environment& environment, const Reader& read,
                          bool& has_counted) {
  if (auto match = find(shelf, environment, read)) return std::move(*match);
  const std::lock_guard lock(compile_mutex_);
  if (auto match = find(shelf, environment, read)) return std::move(*match);
  const Routine routine = shelf.routine.lock();
  std::optional<Imported> stage =
      compiler_.import({*routine, shelf.last_reads, environment, read, &shelf == model_});
  if (!stage) internal_error("a stage needs more than its example");
  add(shelf, environment.cursor, compiler_.compile(std::move(*stage)), has_counted);
  if (auto match = find(shelf, environment, read)) return std::move(*match);
  internal_error("a variant refuses the call that it was made for");
}

std::vector<VariantPtr> VariantStore::list(bool only_latest) const {
  const std::lock_guard lock(mutex_);
  std::vector<VariantPtr> variants;
  for (const auto& [routine, shelf] : shelves_) {
    for (const auto& [cursor, known] : shelf.stages)
      variants.insert(variants.end(), only_latest ? known->end() - 1 : known->begin(), known->end());
  }
  return variants;
}

int VariantStore::compilations() const {
  const std::lock_guard lock(mutex_);
  return compilations_;
}

}  // namespace castiron
