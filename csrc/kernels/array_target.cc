// The kernels of programs for one instruction set. It is compiled as target.cc is.
#include "kernels/contraction-inl.h"
#include "kernels/depthwise-inl.h"
#include "kernels/dots-inl.h"
#include "kernels/elementwise-inl.h"
#include "kernels/linear_attention-inl.h"
#include "kernels/reductions-inl.h"
#include "kernels/resampling-inl.h"
#include "kernels/softmax-inl.h"
#include "kernels/transpose-inl.h"

namespace ort_recurrent::kernels {

extern const ArrayKernels ORT_RECURRENT_ARRAY_TABLE;
constinit const ArrayKernels ORT_RECURRENT_ARRAY_TABLE = {
    kElementwise,
    kChained,
    kReductions,
    kIdentity,
    kInverseDeviation,
    Transpose<Tag<float>>,
    Interleave<Tag<float>>,
    Deinterleave<Tag<float>>,
    ReverseRows<Tag<float>>,
    ReadEveryOther<Tag<float>>,
    ZipRows<Tag<float>>,
    WeightedSum,
    Depthwise,
    Contract,
    kMasksLastPanel,
    MultiplyAlongDepth,
    SoftmaxRows<false>,
    SoftmaxRows<true>,
    SampleGrid,
    ResizeAxis,
    AttendLinearly,
};

}  // namespace ort_recurrent::kernels
