// Writes the graph that ORT shows to a provider as an ONNX model. The file that it came from may
// have changed since, and bytes leave none. The same graph always gives the same bytes.
#pragma once

#include <set>

#include "base/attributes.h"
#include "hosts/message.h"
#include "ort/api.h"

namespace ort_recurrent::hosts {

// Calls a pair of ORT's functions, which count a list and fill it.
template <class Item, class Count, class Fill, class Owner>
std::vector<const Item*> ListOf(Count count, Fill fill, const Owner* owner) {
  std::vector<const Item*> items(ort::Get<size_t>(count, owner));
  if (!items.empty()) ort::Check(fill(owner, items.data(), items.size()));
  return items;
}

std::vector<const OrtNode*> NodesOf(const OrtGraph* graph);
// One that is left out has an empty name.
Strings InputNamesOf(const OrtNode* node);
Strings OutputNamesOf(const OrtNode* node);
// Returns the domain of a node, at any depth, whose op is neither ONNX's nor ORT's.
std::optional<std::string> OtherDomainIn(const OrtGraph* graph);

class GraphWriter {
 public:
  // Throws LeftAlone if a fused node could not take the graph's place. The model refers to the
  // graph's weights and to this writer.
  Message Write(const OrtGraph* graph);

  // The model's ports. Those that no node touches are left out, since ORT serves them itself.
  Strings inputs, outputs;
  std::set<std::string> initializers;
  bool has_input_of_subgraphs_alone = false;

 private:
  Message WriteBody(const OrtGraph* graph);
  Message WriteNode(const OrtNode* node);
  Message WriteAttribute(const OrtOpAttr* attribute, const std::string& name);
  void WritePorts(const OrtGraph* graph, Message& body);

  std::set<std::string> domains_ = {""};  // that its nodes use
  std::vector<ort::Owned<OrtValue>> attribute_tensors_;
};

}  // namespace ort_recurrent::hosts
