// The driver's shortest way, for small cells of which several fit in one vector: those of several
// rows, both directions, and even two layers. The results are the same, bit for bit.
#pragma once

#include <span>

#include "rnn/sequence.h"

namespace ort_recurrent {

// Returns whether a layer's cells could share vectors.
bool CanPackCells(const Sequence<float>& sequence);
// Returns whether that is faster, for so many layers like this one.
bool IsWorthPacking(const Sequence<float>& sequence, size_t layers = 1);
// Returns whether two layers that can each be packed can also be packed together.
bool AreAlike(const Sequence<float>& first, const Sequence<float>& second);

size_t PackedCellsScratchBytes(const Sequence<float>& sequence, size_t layers = 1);
// Returns scratch that has the layers' weights laid out in it, which any number of calls may share.
Buffer PackCellWeights(std::span<const Sequence<float>> layers);
// Runs the rows from `begin` to `end` of one layer or two. A call reads the states of a row before
// it writes them.
void RunPackedCells(std::span<const Sequence<float>> layers, size_t begin, size_t end,
                    std::byte* scratch, bool has_weights = false);

}  // namespace ort_recurrent
