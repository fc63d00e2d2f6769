// Declares the planner's passes, in their order. Each is a file in this folder, which explains it.
#pragma once

#include "program/builder.h"
#include "program/plan/plan.h"

namespace ort_recurrent::program {

// Emits one step's tasks, with the copies that take values to and from the ports.
Outline LowerProgram(const Program& program, const PlanSizes& request, Builder& builder);

void RemoveDeadTasks(Work& work);
// Returns whether any task is guarded.
bool SpreadGuards(Work& work);
void FuseEpilogues(Work& work);
// Moves what is the same in every step to Stage::kFirst, and sorts the tasks by stage.
void HoistInvariants(Work& work);
// Makes Stage::kChunk run `steps` steps.
void BatchSteps(Work& work, const Size& steps);
// These are for work that has been through BatchSteps. The first returns the most that a chunk
// holds at any time for each of its steps. The pass that may come next is in lanes.h.
int64_t LiveBytesOfAStep(const Work& work);
int64_t BestChunkSteps(const Work& work);
void LinkProducts(Work& work);
void RemoveCopies(Work& work);
// `step_axes` is 1 if the tasks of Stage::kChunk have an axis for the steps, or else 0.
void CopyWithGaps(Work& work, size_t step_axes);
void JoinNeighbours(Work& work);
void PairTinyLayers(Work& work);
// Makes each guard a shared loop.
void NestGuards(Work& work);
void SplitIntoBlocks(Work& work, size_t threads);
Arenas PlaceArrays(Work& work);

}  // namespace ort_recurrent::program
