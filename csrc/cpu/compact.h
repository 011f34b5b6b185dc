// Backend::compact and its memory. They have a unit of their own, for the sake of the build's time.
#pragma once

#include "common/basics.h"

namespace stein::STEIN_TARGET {

Index compact_bytes(const CompactJob& job, const Context& context);
Index compact(const CompactJob& job, Index step, const Context& context);

}  // namespace stein::STEIN_TARGET
