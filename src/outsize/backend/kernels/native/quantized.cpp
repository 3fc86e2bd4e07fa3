// The matmul with quantized weights, which are unpacked only in registers or in L1.
//
// Tokens of 16 bits are rounded to bytes, with a scale for each block, and are multiplied as
// integers. Tokens in float32 are multiplied exactly, as are all in a build without HAS_BYTE_DOT.
#include "blocks_codebook.h"
#include "blocks_fp4.h"
#include "blocks_integer.h"
#include "quantized_columns.h"
#include "quantized_few.h"
#include "quantized_floats.h"
#include "quantized_groups.h"
#include "quantized_many.h"

namespace {

// All that is compiled for one format of levels.
struct FormatKernels {
    i64 run_bytes;
    UnpackRun unpack;
    FewKernels few;
    ManyKernels many;
};

template <class Format> FormatKernels kernels_of() {
    FormatKernels kernels = {Format::RUN_BYTES, unpack_run<Format>, {}, {}};
    if constexpr (HAS_BYTE_DOT) {
        kernels.few = FewKernels::of<Format>();
        kernels.many = ManyKernels::of<Format>();
    }
    return kernels;
}

FormatKernels find_kernels(i64 format) {
    switch (format) {
        case 2: return kernels_of<NibbleFormat<4, false>>();
        case 3: return kernels_of<NibbleFormat<4, true>>();
        case 6: return kernels_of<NibbleFormat<5, false>>();
        case 7: return kernels_of<NibbleFormat<5, true>>();
        case 8: return kernels_of<Q8_0>();
        case 10: return kernels_of<Q2_K>();
        case 11: return kernels_of<Q3_K>();
        case 12: return kernels_of<NibbleKFormat<4>>();
        case 13: return kernels_of<NibbleKFormat<5>>();
        case 14: return kernels_of<Q6_K>();
        case 16: return kernels_of<XxsFormat<2>>();
        case 17: return kernels_of<IQ2_XS>();
        case 18: return kernels_of<XxsFormat<3>>();
        case 19: return kernels_of<IQ1_S>();
        case 20: return kernels_of<IQ4_NL>();
        case 21: return kernels_of<IQ3_S>();
        case 22: return kernels_of<IQ2_S>();
        case 23: return kernels_of<IQ4_XS>();
        case 29: return kernels_of<IQ1_M>();
        case 34: return kernels_of<TQ1_0>();
        case 35: return kernels_of<TQ2_0>();
        case 39: return kernels_of<MXFP4>();
        case 40: return kernels_of<NVFP4>();
        case 41: return kernels_of<Q1_0>();
        case 42: return kernels_of<Q2_0>();
        case INT4_ROWS: return kernels_of<NibblesInOrder<false, false>>();
        case INT8_ROWS: return kernels_of<BytesInOrder<true>>();
        case UINT8_ROWS: return kernels_of<BytesInOrder<false>>();
        case MXFP4_ROWS: return kernels_of<NibblesInOrder<true, false>>();
        case NVFP4_ROWS: return kernels_of<NibblesInOrder<true, true>>();
    }
    return {};
}

// Returns a status, as read_fully does.
int multiply_levels(const Workspace& workspace, const QuantizedWeight& weight, const Input& x,
                    i64 tokens, const Output& out) {
    FormatKernels kernels = find_kernels(weight.format);
    if (!kernels.unpack) return ENOSYS;
    StoredRows stored = weight.stored_rows(weight.inputs * kernels.run_bytes / RUN);
    if (!HAS_BYTE_DOT || x.dtype == FLOAT32) {
        return multiply_levels_in_floats(workspace, weight, stored, kernels.unpack, x, tokens, out);
    }
    if (tokens <= FEW_TOKENS) {
        return multiply_few_in_bytes(workspace, weight, stored, kernels.few, x, tokens, out);
    }
    multiply_many_in_bytes(workspace, weight, kernels.many, x, tokens, out);
    return 0;
}

}  // namespace

// Does what outsize_matmul does, for an `x` whose rows are contiguous.
EXPORT i64 outsize_matmul_blocks(const Workspace* workspace, const QuantizedWeight* stored_weight,
                                 const char* x, i64 x_dtype, i64 x_token_stride,
                                 i64 /* x_input_stride */, i64 tokens, char* out, i64 out_dtype,
                                 i64 out_stride, const char* bias, i64 add, i64 same_x) {
    const QuantizedWeight& weight = *stored_weight;
    Input input{x, x_dtype, x_token_stride, 1};
    Output output{out, out_dtype, out_stride, bias, add != 0, weight.read_factor()};
    if (!same_x) workspace->token_layout = NO_TOKENS;
    switch (weight.format) {
        case FP8_ROWS: return multiply_fp8(*workspace, weight, input, tokens, output);
        case GPTQ4_COLUMNS:
        case AWQ_COLUMNS: {
            bool is_awq = weight.format == AWQ_COLUMNS;
            multiply_columns<4>(*workspace, weight, is_awq, input, tokens, output);
            return 0;
        }
        case GPTQ8_COLUMNS:
            multiply_columns<8>(*workspace, weight, false, input, tokens, output);
            return 0;
        default: return multiply_levels(*workspace, weight, input, tokens, output);
    }
}
