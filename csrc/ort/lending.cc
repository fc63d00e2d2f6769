#include "ort/lending.h"

#include <algorithm>

namespace ort_recurrent::ort {
namespace {

thread_local Lending* offered = nullptr;

}  // namespace

void Lend(Lending* lending) { offered = lending; }

bool TryRunOnLoans(const program::TensorIterator& iterator, std::span<Tensor> inputs,
                   std::span<const std::string> output_names, Call& call) {
  if (!offered) return false;
  offered->weight_bytes = iterator.program().packed_bytes;
  const std::span<Loan> loans(offered->loans, offered->count);
  std::vector<program::LentPort> ports;
  for (Loan& loan : loans) {
    const auto output = std::ranges::find(output_names, loan.output);
    if (output == output_names.end() ||
        std::ranges::count(inputs, loan.stand_in, &Tensor::data) != 1)
      continue;
    const auto input = std::ranges::find(inputs, loan.stand_in, &Tensor::data);
    ports.push_back({size_t(input - inputs.begin()), size_t(output - output_names.begin()),
                     loan.axis, loan.capacity});
    input->data = loan.data;
    loan.answer = Loan::kTaken;  // as far as its ports show
  }
  if (ports.empty()) return false;
  if (ports.size() == loans.size()) iterator.RunOnLoans(inputs, ports, loans, call, &call);
  return true;
}

}  // namespace ort_recurrent::ort
