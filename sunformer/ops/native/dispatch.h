// Chooses kernels by instruction set, at run time.
#pragma once

#include <string_view>

#include "kernels.h"

namespace sunformer {

// The kernels of that name, or null if this build or this processor lacks them.
const Kernels* FindKernels(std::string_view isa);

}  // namespace sunformer
