// Finds the strongly connected components of a directed graph.
#pragma once

#include <cstddef>
#include <vector>

namespace ort_recurrent::program {

// For each node, the nodes that its edges lead to.
using Graph = std::vector<std::vector<size_t>>;

// Returns the components, each with its nodes ascending. Every edge between two leads forwards, and
// where that leaves a choice, the one whose last node is lowest comes first.
std::vector<std::vector<size_t>> OrderedComponents(const Graph& graph);

}  // namespace ort_recurrent::program
