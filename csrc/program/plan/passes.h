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
// Returns the best number of steps in a chunk, for work that has been through BatchSteps.
int64_t BestChunkSteps(const Work& work);
void LinkProducts(Work& work);
void RemoveCopies(Work& work);
void PairTinyLayers(Work& work);
// Makes each guard a shared loop.
void NestGuards(Work& work);
void SplitIntoBlocks(Work& work, size_t threads);
Arenas PlaceArrays(Work& work);

}  // namespace ort_recurrent::program
