// The table of kernels for one instruction set. CMake compiles this file once for each, with that
// set's flags and with ORT_RECURRENT_TABLE naming the table.
#include "kernels/cells_in_lanes-inl.h"
#include "kernels/convert-inl.h"
#include "kernels/gates-inl.h"
#include "kernels/integers-inl.h"
#include "kernels/packed_cells-inl.h"
#include "kernels/product-inl.h"
#include "kernels/quantize-inl.h"
#include "kernels/unpacked-inl.h"

namespace ort_recurrent::kernels {
namespace {

template <GateStage kStage>
constexpr void AddSmallCells(CellKernels<float>& table) {
  table.small_cells[false][size_t(kStage)] = StepSmallCells<kStage, false>;
  table.small_cells[true][size_t(kStage)] = StepSmallCells<kStage, true>;
  table.packed_cells[false][size_t(kStage)] = StepPackedCells<kStage, false>;
  table.packed_cells[true][size_t(kStage)] = StepPackedCells<kStage, true>;
  table.cells_in_lanes[false][size_t(kStage)] = StepCellsInLanes<kStage, false>;
  table.cells_in_lanes[true][size_t(kStage)] = StepCellsInLanes<kStage, true>;
}

template <class T, size_t... kStage>
constexpr CellKernels<T> MakeCellKernels(std::index_sequence<kStage...>) {
  CellKernels<T> table{kLanes<T>,
                       {},
                       {{FinishGates<GateStage{kStage}, T, UsualActivations<T, false>>...},
                        {FinishGates<GateStage{kStage}, T, UsualActivations<T, true>>...}},
                       {FinishGates<GateStage{kStage}, T, GeneralActivations<T>>...},
                       {},
                       {},
                       {},
                       PackPanel<T>};
  table.multiply[size_t(PanelFormat::kNative)] = Multiply<FloatTiles<T, T>>;
  table.multiply[size_t(PanelFormat::kUnpacked)] = MultiplyUnpacked<T>;
  if constexpr (sizeof(T) == 4) {
    AddSmallCells<GateStage::kLstm>(table);
    AddSmallCells<GateStage::kGruLinearBeforeReset>(table);
    AddSmallCells<GateStage::kRnn>(table);
    table.multiply[size_t(PanelFormat::kFloat16)] = MultiplyHalves<hwy::float16_t>;
    table.multiply[size_t(PanelFormat::kBFloat16)] = MultiplyHalves<hwy::bfloat16_t>;
    table.multiply[size_t(PanelFormat::kInt8)] = Multiply<IntegerTiles<Int8Dot>>;
    table.multiply[size_t(PanelFormat::kInt16)] = Multiply<IntegerTiles<Int16Dot>>;
  }
  return table;
}

}  // namespace

extern const ArrayKernels ORT_RECURRENT_ARRAY_TABLE;

// A constant, so that no code of this instruction set runs when the library loads.
extern const Target ORT_RECURRENT_TABLE;
constinit const Target ORT_RECURRENT_TABLE = {
    MakeCellKernels<float>(std::make_index_sequence<kGateStageCount>()),
    MakeCellKernels<double>(std::make_index_sequence<kGateStageCount>()),
    !HWY_ARCH_X86 || HWY_TARGET <= HWY_AVX2,
    Int8Dot::kTakesLowest,
    ToInt8Row,
    ToGivenInt8Row,
    ToInt16Row,
    Widen<hwy::float16_t>,
    Widen<hwy::bfloat16_t>,
    Narrow<hwy::float16_t>,
    Narrow<hwy::bfloat16_t>,
    &ORT_RECURRENT_ARRAY_TABLE,
};

}  // namespace ort_recurrent::kernels
