// The work that each kernel of a step does, from its grid and its arguments. The kernels' own sources
// are included, so a change to their arguments is an error here.

#include <ptx.cuh>

#include <algorithm>

// Their bodies are parsed, but not compiled.
#undef KERNEL
#define KERNEL(name, Arguments, threads) \
    using name##_arguments = Arguments;  \
    inline void name(const Arguments& a)

#include "all.cu"

namespace {

// h100.py's `Work` says what these mean.
struct Description {
    const char* kind;
    double activation_bytes = 0, weight_bytes = 0, moved_bytes = 0, flops = 0;
    int head_dim = 0, keys = 0;
};

struct Launch {
    Extent grid;
    // The length of a language model's sequences.
    int context_tokens;

    double blocks() const { return double(grid.x) * grid.y * grid.z; }
};

struct Describer {
    Description (*describe)(const void* arguments, const Launch& launch);
    size_t argument_bytes;
};

std::map<std::string, Describer> describers;

#define DESCRIBE(name)                                                                    \
    Description describe_##name(const name##_arguments&, const Launch&);                  \
    const auto name##_describer = describers[#name] = {                                   \
        [](const void* a, const Launch& launch) {                                         \
            return describe_##name(*static_cast<const name##_arguments*>(a), launch);     \
        },                                                                                \
        sizeof(name##_arguments)};                                                        \
    Description describe_##name(const name##_arguments& a, const Launch& launch)

double round_up(i64 count, int multiple) { return (count + multiple - 1) / multiple * multiple; }

// The bytes in a column of an operand. One that all rows share is too small to count.
double bytes(const Rows& rows, i64 count) { return rows && rows.stride ? 2. * count : 0; }
double bytes(const MixedRows& rows, i64 count) {
    return rows && rows.stride ? (rows.is_f32 ? 4. : 2.) * count / rows.period : 0;
}

template <class... Operands>
double matrix_bytes(i64 rows, int width, const Operands&... operands) {
    return width * (bytes(operands, rows) + ...);
}

template <class... Pointers>
int present(Pointers... pointers) {
    return ((pointers != nullptr) + ...);
}

Description flash(const AttentionArguments& a, const Launch& launch, int head_dim) {
    const double keys = round_up(a.tokens, 4096 / head_dim) / (a.is_causal ? 2 : 1);
    Description work = {"attention, ours"};
    const double heads = double(launch.grid.y) * launch.grid.z;
    work.activation_bytes = 4 * heads * a.head_dim * (a.query_end - a.first_query + a.tokens);
    work.flops = 4 * launch.blocks() * BLOCK_M * keys * head_dim;
    work.head_dim = head_dim, work.keys = a.tokens;
    return work;
}

DESCRIBE(attention_64) { return flash(a, launch, 64); }
DESCRIBE(attention_128) { return flash(a, launch, 128); }
DESCRIBE(attention_lengths) { return {"attention, cuDNN"}; }

Description tiled_gemm(const GemmArguments& a, const Launch& launch, int rows, int columns) {
    Description work = {"GEMM, ours", 2. * a.rows * a.inputs};
    for (int at = 0; at < a.layer_count; at++) {
        const GemmLayer& layer = a.layers[at];
        work.weight_bytes += 2. * launch.grid.z * a.inputs * layer.outputs;
        if (a.is_gated && at > 0) continue;
        work.activation_bytes += matrix_bytes(a.rows, layer.outputs, layer.output, a.residual, a.gate) +
                                 4. * a.rows * layer.outputs * present(layer.addend, layer.output_f32);
    }
    work.moved_bytes = 2. * a.rows * a.inputs * launch.grid.y + work.weight_bytes * launch.grid.x;
    work.flops = 2 * launch.blocks() * rows * columns * a.inputs;
    return work;
}

DESCRIBE(gemm_16) { return tiled_gemm(a, launch, 16, 32); }
DESCRIBE(gemm_32) { return tiled_gemm(a, launch, 32, 32); }
DESCRIBE(gemm_64) { return tiled_gemm(a, launch, 64, 64); }
DESCRIBE(gemm_64_wide) { return tiled_gemm(a, launch, 64, 96); }
DESCRIBE(gemm_128) { return tiled_gemm(a, launch, 128, 128); }
DESCRIBE(gemm_128_wide) { return tiled_gemm(a, launch, 128, 160); }
DESCRIBE(gemm_quantized) {
    Description work = tiled_gemm(a, launch, 32, 32);
    work.moved_bytes -= work.weight_bytes * launch.grid.x;
    work.weight_bytes = 0;
    for (int at = 0; at < a.layer_count; at++) {
        const GemmLayer& layer = a.layers[at];
        work.weight_bytes += 1. * launch.grid.z * layer.quantization.row_bytes * layer.outputs;
    }
    work.moved_bytes += work.weight_bytes * launch.grid.x;
    return work;
}
DESCRIBE(dequantize_rows) {
    return {"copies", 2. * a.rows * a.width, 1. * a.rows * a.quantization.row_bytes};
}
DESCRIBE(gemm_f32) {
    const double weights = 4. * a.inputs * a.outputs;
    return {"GEMM, ours", 4. * a.rows * (a.inputs + a.outputs), weights, a.rows * weights};
}

Description norm(const NormArguments& a) {
    const double rope = a.cos_sin ? 4. * a.rows / a.rows_per_token * a.head_dim : 0;
    return {"norms and RoPE", rope + matrix_bytes(a.rows, a.width, a.x, a.output, a.residual, a.sum,
                                                  a.gate, a.shift, a.scale)};
}

DESCRIBE(norm_heads) { return norm(a); }
DESCRIBE(norm_rows) { return norm(a); }
DESCRIBE(qk_norm) {
    Description work = {"norms and RoPE"};
    for (const QkNormPart& part : a.parts) {
        // A stream's queries and keys read the same angles.
        work.activation_bytes += part.rows * a.head_dim * (4. * a.heads + (part.cos_sin ? 2 : 0));
    }
    return work;
}
DESCRIBE(rope_neox) { return {"norms and RoPE", matrix_bytes(a.rows, a.width, a.x, a.output)}; }

DESCRIBE(elementwise) {
    return {"elementwise", matrix_bytes(a.rows, a.width, a.x, a.output, a.residual, a.gate)};
}

DESCRIBE(copy_view) {
    double count = a.run;
    for (int axis = 0; axis < a.axes; axis++) count *= a.sizes[axis];
    return {"copies", count * (a.from.element_bytes + a.to.element_bytes)};
}
DESCRIBE(gather_rows) { return {"copies", 4. * a.rows * a.width}; }

DESCRIBE(chacha_noise) { return {"sampler", 4. * a.count}; }
DESCRIBE(sampler_step) {
    return {"sampler", 4. * a.count * present(a.latent, a.conditional, a.unconditional, a.skipped,
                                              a.history, a.noise, a.given, a.mask, a.kept, a.next,
                                              a.mean, a.denoised)};
}
DESCRIBE(mix_latents) {
    return {"sampler", 4. * a.count * present(a.output, a.terms[0], a.terms[1], a.terms[2], a.terms[3])};
}
DESCRIBE(rescale_guidance) { return {"sampler", 4. * 3 * a.channels * a.height * a.width}; }

DESCRIBE(store_kv) {
    return {"norms and RoPE", 4. * a.rows * (a.heads + 2 * a.cache.kv_heads) * a.cache.head_dim};
}

// Paged attention is described as in decoding, where the grid's x is a sequence and its y a KV head.
double query_bytes(const PagedArguments& a, const Launch& launch) {
    return 2. * launch.grid.x * launch.grid.y * a.heads_per_kv * a.cache.head_dim;
}

double partial_bytes(const PagedArguments& a, const Launch& launch) {
    const double splits = std::min<double>(SPLITS, round_up(launch.context_tokens, BLOCK_N) / BLOCK_N);
    return 2 * splits * query_bytes(a, launch);
}

Description paged(const PagedArguments& a, const Launch& launch, double written_bytes) {
    const double values = launch.grid.x * launch.grid.y * double(launch.context_tokens) * a.cache.head_dim;
    Description work = {"attention, paged", query_bytes(a, launch) + written_bytes, 4 * values};
    work.flops = 4 * WARP_PAIRS * values;
    return work;
}

DESCRIBE(paged_decode_64) { return paged(a, launch, partial_bytes(a, launch)); }
DESCRIBE(paged_decode_128) { return paged(a, launch, partial_bytes(a, launch)); }
DESCRIBE(paged_merge) { return {"attention, paged", partial_bytes(a, launch) + query_bytes(a, launch)}; }
DESCRIBE(paged_prefill_64) { return paged(a, launch, query_bytes(a, launch)); }
DESCRIBE(paged_prefill_128) { return paged(a, launch, query_bytes(a, launch)); }

DESCRIBE(sample_max) { return {"sampler", 4. * launch.grid.x * a.vocabulary}; }
DESCRIBE(sample_weigh) { return {"sampler", 4. * launch.grid.x * a.vocabulary}; }
DESCRIBE(sample_tokens) { return {"sampler", 4. * launch.grid.x * SLICE_TOKENS}; }

}  // namespace

// Returns JSON, or null for a kernel that is not described.
extern "C" const char* describe(const char* name, const void* arguments, int argument_bytes,
                                unsigned x, unsigned y, unsigned z, int context_tokens) {
    const auto found = describers.find(name);
    if (found == describers.end() || found->second.argument_bytes != argument_bytes) return nullptr;
    const Launch launch = {{x, y, z}, context_tokens};
    const Description work = found->second.describe(arguments, launch);
    static char json[512];
    snprintf(json, sizeof json,
             R"({"kind": "%s", "blocks": %.0f, "activation_bytes": %.0f, "weight_bytes": %.0f, )"
             R"("moved_bytes": %.0f, "flops": %.0f, "head_dim": %d, "keys": %d})",
             work.kind, launch.blocks(), work.activation_bytes, work.weight_bytes, work.moved_bytes,
             work.flops, work.head_dim, work.keys);
    return json;
}
