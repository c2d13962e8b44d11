// Chooses kernels by instruction set, at run time.
#pragma once

#include <string_view>

#include "kernels.h"

namespace sunformer {

struct InstructionSet {
  std::string_view name;
  const Kernels& floats;  // those of a smaller set, if this one adds only integer instructions
  const Int8Kernels& int8;
  bool (*is_supported)();
};

// Returns the instruction set of that name, or null if this build or this processor lacks it.
const InstructionSet* FindInstructionSet(std::string_view name);

}  // namespace sunformer
