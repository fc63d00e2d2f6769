// Kosaraju's algorithm and then Kahn's, neither with recursion: a path may be as long as a program.
#include "program/plan/components.h"

#include <algorithm>
#include <cstdint>
#include <set>

namespace ort_recurrent::program {
namespace {

// Appends the nodes that are newly reached from `root`, each after all that it reaches.
void Search(const Graph& graph, size_t root, std::vector<bool>& seen,
            std::vector<size_t>& finished) {
  if (seen[root]) return;
  seen[root] = true;
  std::vector<std::pair<size_t, size_t>> path = {{root, 0}};
  while (!path.empty()) {
    auto& [node, edge] = path.back();
    if (edge == graph[node].size()) {
      finished.push_back(node);
      path.pop_back();
    } else if (const size_t next = graph[node][edge++]; !seen[next]) {
      seen[next] = true;
      path.emplace_back(next, 0);
    }
  }
}

std::vector<std::vector<size_t>> Components(const Graph& graph) {
  Graph reversed(graph.size());
  std::vector<bool> seen(graph.size());
  std::vector<size_t> finished;
  for (size_t node = 0; node < graph.size(); ++node) {
    for (const size_t next : graph[node]) reversed[next].push_back(node);
    Search(graph, node, seen, finished);
  }
  seen.assign(graph.size(), false);
  std::vector<std::vector<size_t>> components;
  for (auto node = finished.rbegin(); node != finished.rend(); ++node) {
    if (seen[*node]) continue;
    Search(reversed, *node, seen, components.emplace_back());
    std::ranges::sort(components.back());
  }
  return components;
}

}  // namespace

std::vector<std::vector<size_t>> OrderedComponents(const Graph& graph) {
  std::vector<std::vector<size_t>> components = Components(graph), ordered;
  std::vector<size_t> component_of(graph.size()), edges_in(components.size());
  for (size_t c = 0; c < components.size(); ++c) {
    for (const size_t node : components[c]) component_of[node] = c;
  }
  for (size_t node = 0; node < graph.size(); ++node) {
    for (const size_t next : graph[node])
      edges_in[component_of[next]] += component_of[next] != component_of[node];
  }
  std::set<size_t> ready;  // by their last nodes
  for (size_t c = 0; c < components.size(); ++c) {
    if (edges_in[c] == 0) ready.insert(components[c].back());
  }
  while (!ready.empty()) {
    const size_t c = component_of[ready.extract(ready.begin()).value()];
    for (const size_t node : components[c]) {
      for (const size_t next : graph[node]) {
        const size_t other = component_of[next];
        if (other != c && --edges_in[other] == 0) ready.insert(components[other].back());
      }
    }
    ordered.push_back(std::move(components[c]));
  }
  return ordered;
}

}  // namespace ort_recurrent::program
