// The op library's side of base/loans.h.
#pragma once

#include "ort/direct_call.h"
#include "ort/node.h"
#include "program/tensor_iterator.h"

namespace ort_recurrent::ort {

// Returns false, having run nothing, unless this thread offers loans for these inputs. Otherwise it
// answers them, and runs the program if that takes them all.
bool TryRunOnLoans(const program::TensorIterator& iterator, std::span<Tensor> inputs,
                   std::span<const std::string> output_names, Call& call);

}  // namespace ort_recurrent::ort
