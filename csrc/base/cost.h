// The thresholds of profit in C++: how fast the machine is taken to be, what a thread is worth, and
// how much of a cache a piece of work may take. None changes a bit of any result. Cycles are rough
// counts. Where two users of one idea have different numbers, each was measured on its own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/machine.h"

namespace ort_recurrent::cost {

// ---- Speeds

// Of whole vectors.
inline constexpr double kMultiplyAddsPerCycle = 2;
inline constexpr double kCyclesForGates = 20;  // of a vector of a cell's units
inline constexpr double kBytesPerCycleFromL2 = 32;
inline constexpr double kBytesPerCycleFromL3 = 24;

// ---- Threads. A worker's share must be worth several times what waking it costs.

// The least share of a recurrent layer, of a loop over blocks, and of a call's independent steps.
inline constexpr double kCyclesPerLayerWorker = 12000;
inline constexpr double kCyclesPerBlockWorker = 15000;
inline constexpr double kCyclesPerChunkWorker = 30000;
// The least share of one product, in vector multiply-adds.
inline constexpr double kMultiplyAddsPerProductWorker = 40000;
// Weights from memory count as this many rows: each thread brings a bandwidth of its own.
inline constexpr size_t kRowsAsSlowAsFarWeights = 64;
// A worker's part of one recurrent step must be worth a few cache misses between cores, which may
// not even share an L3.
inline constexpr double kCyclesPerStepPart = 2500;
// A worker that takes whole chunks reads all of the weights, which needs this many steps to repay.
inline constexpr int64_t kStepsPerChunkWorker = 16;
// A step as long as this has work for many threads within it.
inline constexpr double kCyclesOfLongStep = 500000;
// A stream's step that is shorter than this gains more by skipping ORT than by using its threads.
inline constexpr double kCyclesWorthOrtsThreads = 200000;
// Workers start at different times, so each should have a few blocks.
inline constexpr int64_t kBlocksPerWorker = 4;
// It takes about this many small cells to fill the time that one spends waiting.
inline constexpr size_t kSmallCellsPerWorker = 4;
// A matrix that is mostly zero is multiplied a panel at a time, over the band of each that is not.
// That pays if the bands, with the terms that starting one is worth, are at most this share of it.
inline constexpr double kShareOfNarrowBands = 0.4;
inline constexpr size_t kTermsForABand = 8;
// Spreading a row's products over a vector for each gate must save this many vector multiply-adds.
inline constexpr size_t kMultiplyAddsWorthSpreading = 256;
// Laying out the weights for cells that share a vector takes as long as these many single steps.
inline constexpr size_t kCellStepsWorthPacking = 6;

// ---- Planning again, for sizes that a plan serves already

inline constexpr double kPlanningCyclesPerTask = 20000;
// The factor by which sizes may differ from a plan's sample before its blocks suit them badly.
inline constexpr double kFarFromSample = 2.5;
// How many times as long as planning the calls must have taken: those of sizes so far away, with
// and without threads to gain, and those of one set of sizes, whose own plan folds more constants.
inline constexpr double kRunsPerPlanForThreads = 2;
inline constexpr double kRunsPerPlanFarAway = 15;
inline constexpr double kRunsPerExactPlan = 50;

// ---- Rows of a product, which share each weight that it fetches

// Enough to fill its register tiles, and to hide the fetching of weights from L2 or from beyond.
inline constexpr int64_t kRowsForTiles = 12;
inline constexpr int64_t kRowsForL2 = 24;
inline constexpr int64_t kRowsForMemory = 96;
// The share of a group's time that products may take, at worst, in blocks with fewer rows.
inline constexpr double kStarvedShare = 0.25;
// In a recurrent step, more than this gain nothing, and push the state out of L2.
inline constexpr size_t kMaxGroupRows = 96;
// The most that a recurrent layer projects at once.
inline constexpr size_t kMaxChunkRows = 512;
// The fewest that it projects while another worker takes the steps: three of the tallest tiles.
inline constexpr size_t kAheadRows = 18;
// Enough to repay packing a matrix that is computed in the call.
inline constexpr int64_t kRowsForPacking = 16;

// Up to this many rows do not repay transposing the other matrix, and fewer columns than this leave
// too many lanes idle.
inline constexpr int64_t kRowsForDots = 4;
inline constexpr int64_t kRowsForShortDots = 2;
inline constexpr int64_t kColumnsForDots = 4;

// Projecting the queries, and not a cache, must take this many times fewer multiplications.
inline constexpr int64_t kGainFromReassociating = 2;

// ---- Lengths

// The most steps of a program that run as one chunk.
inline constexpr int64_t kMaxChunkSteps = 128;
// In vectors. A shorter row costs more to start and to end than a smaller cache saves.
inline constexpr int64_t kLongRow = 8;
// A loop as long as this repays a kernel's strides. For a shorter one, calls cost more.
inline constexpr int64_t kLongLoop = 8;
// From here on, memcpy beats our own copy.
inline constexpr int64_t kFloatsForMemcpy = 512;
// Shorter runs are copied in one piece, gaps and all, if they are this share of it.
inline constexpr double kShareWithoutGaps = 0.66;

// ---- Convolutions

// For the layouts of wide images: the cycles to transpose an element, and how much longer a
// multiply-add takes with positions in the lanes, which are seldom aligned.
inline constexpr double kCyclesToTranspose = 0.25;
inline constexpr double kProductAlongWidth = 1.25;
inline constexpr double kDepthwiseAlongWidth = 2;
// With more outputs than this, a convolution fills its lanes well enough with those.
inline constexpr int64_t kMostOutputsAlongWidth = 64;
// For narrow images, in tenths of a vector multiply-add: to transpose one element of the input, and
// to apply one tap to a vector of positions, or at one position with the channels in the lanes. A
// change of layout is likely to cost the next task too.
inline constexpr int64_t kTransposingAnElement = 4;
inline constexpr int64_t kTapWithWidthLanes = 10;
inline constexpr int64_t kTapWithChannelLanes = 5;
// With no more input channels than this, a padded copy costs less than looking out for the edges.
inline constexpr int64_t kFewChannels = 8;

// ---- Steps in the lanes

// To transpose an element on its way in or out, and the extra for a pass over a vector in L2.
inline constexpr double kCyclesToChangeLanes = 0.4;
inline constexpr double kCyclesThroughL2 = 0.5;
// To join the lanes of a row's total, which steps in the lanes need not do.
inline constexpr double kCyclesToJoinLanes = 4;
// How much longer a multiply-add takes with one vector of columns, where it waits for its load.
inline constexpr double kProductOfOneVector = 1.4;
// How much longer tiny cells take for the shuffles that let them share a vector.
inline constexpr double kPackedCells = 2.2;
// The least share of a step's time that the lanes must be estimated to save.
inline constexpr double kLeastGainFromLanes = 0.03;

// ---- Shares of the caches, in bytes

// For what one task touches in a block.
inline size_t L1Block() { return ThisMachine().l1_bytes * 2 / 3; }
inline size_t L2Block() { return ThisMachine().l2_bytes / 3; }
inline size_t InnerL2Block() { return ThisMachine().l2_bytes / 6; }
// Weights up to these sizes stay in the cache, which they share with others of their kind.
inline size_t WeightsInL1() { return ThisMachine().l1_bytes / 3; }
inline size_t WeightsInL2() { return ThisMachine().l2_bytes / 3; }
// With more than this in one program, none of them do.
inline size_t WeightsFarBeyondL2() { return ThisMachine().l2_bytes * 4; }
// Up to these, the weights of a recurrent step stay, as they have the cache almost to themselves.
inline size_t StepWeightsInL1() { return ThisMachine().l1_bytes; }
inline size_t StepWeightsInL2() { return ThisMachine().l2_bytes / 2; }
// For the values of a chunk of steps, without and with weights to read.
inline size_t ChunkInL1() { return ThisMachine().l1_bytes / 2; }
inline size_t ChunkInL2() { return ThisMachine().l2_bytes / 4; }
// For those of a chunk with its steps in the lanes. Few of them are in use at any time.
inline size_t ChunkInLanes() { return ThisMachine().l2_bytes / 2 * 3; }
// A copy with gaps is never divided among threads, so it must be short.
inline size_t MostBytesWithGaps() { return ThisMachine().l2_bytes / 4; }
// A step's value this large is better used while it is in the cache than kept for a chunk.
inline size_t BulkyValue() { return ThisMachine().l1_bytes / 4; }
inline size_t BulkyBesideFarWeights() { return ThisMachine().l2_bytes / 12; }
// A computed matrix larger than this competes for a few sets of the cache unless it is packed.
inline size_t MatrixWorthPacking() { return ThisMachine().l1_bytes; }
// Past these sizes as float32, weights are kept in 16 bits: those that came so, and those that lose
// nothing by it.
inline size_t HalvesWorthKeeping() { return ThisMachine().l1_bytes * 2; }
inline size_t FloatsWorthNarrowing() { return ThisMachine().l2_bytes / 4 * 3; }

}  // namespace ort_recurrent::cost
