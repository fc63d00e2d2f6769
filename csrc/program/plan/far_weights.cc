// In a program whose weights are far too many for L2, each product finds its own in L3 or in
// memory. So it is told which product follows, and fetches the first weights of that while it uses
// its last.
#include "program/plan/passes.h"

namespace ort_recurrent::program {

void LinkProducts(Work& work) {
  std::vector<Multiplying*> products;
  for (Task& task : work.tasks) {
    if (auto* const product = std::get_if<Multiplying>(&task.operation))
      products.push_back(product);
  }
  for (size_t i = 0; i < products.size(); ++i)
    products[i]->next = products[(i + 1) % products.size()]->matrix;
}

}  // namespace ort_recurrent::program
