// Named tensors in a file, as tests/support/native_hosts.py writes and reads them. Each has a line
// with its name, one with its type, rank, sizes and count of bytes, and then those bytes.
#pragma once

#include <onnxruntime_c_api.h>

#include <fstream>
#include <string>
#include <vector>

struct NamedTensor {
  std::string name;
  ONNXTensorElementDataType type;
  std::vector<int64_t> shape;
  std::vector<char> data;
};

inline std::vector<NamedTensor> ReadTensors(const std::string& path) {
  std::vector<NamedTensor> tensors;
  std::ifstream file(path, std::ios::binary);
  for (NamedTensor tensor; std::getline(file, tensor.name); tensors.push_back(tensor)) {
    size_t type, rank, bytes;
    file >> type >> rank;
    tensor.type = ONNXTensorElementDataType(type);
    tensor.shape.resize(rank);
    for (int64_t& size : tensor.shape) file >> size;
    file >> bytes;
    tensor.data.resize(bytes);
    file.ignore().read(tensor.data.data(), std::streamsize(bytes));
  }
  return tensors;
}

inline void WriteTensors(const std::string& path, const std::vector<NamedTensor>& tensors) {
  std::ofstream file(path, std::ios::binary);
  for (const NamedTensor& tensor : tensors) {
    file << tensor.name << "\n" << tensor.type << " " << tensor.shape.size();
    for (const int64_t size : tensor.shape) file << " " << size;
    file << " " << tensor.data.size() << "\n";
    file.write(tensor.data.data(), std::streamsize(tensor.data.size()));
  }
}
