// Widening quantized weights. `quantization.rs` describes the rows.
#pragma once

#include "values.cuh"

using u8 = unsigned char;

// A block type has its id in GGUF.
enum QuantType : int {
    Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
    Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14,
    INT8 = 100, FP8_E4M3, FP8_E5M2,
};

struct Quantization {
    QuantType type;
    int row_bytes;
    // A type with a byte for each weight has blocks of one.
    int block_weights_log2, block_bytes;
    // For those types: the columns that share a scale, and where a row's scales start.
    int group_size, scales_offset;

    DEVICE int block_offset(int column) const {
        return (column >> block_weights_log2) * block_bytes;
    }
    DEVICE float scale(const u8* row, int column) const {
        if (type < INT8) return 1;
        return reinterpret_cast<const float*>(row + scales_offset)[column / group_size];
    }
};

// Blocks start at even addresses.
DEVICE u32 word_at(const u8* at) { return *reinterpret_cast<const unsigned short*>(at); }
DEVICE float f16_at(const u8* at) { return widen_f16(word_at(at)); }

// Eight weights' codes, a byte each.
struct Codes {
    u32 words[2];

    DEVICE u32 operator[](int at) const { return words[at / 4] >> at % 4 * 8 & 0xff; }
    DEVICE Codes below(Codes high, int bits) const {
        return {{words[0] | high.words[0] << bits, words[1] | high.words[1] << bits}};
    }
    DEVICE Vec8 affine(float scale, float offset) const {
        Vec8 x;
        // A code in the low bits of 2²³ spares the conversion, which is slow. The product is exact.
        UNROLLED (int i = 0; i < 8; i++) {
            x[i] = fmaf(__uint_as_float(0x4b000000 | (*this)[i]) - 8388608.f, scale, offset);
        }
        return x;
    }
    DEVICE Vec8 centred(float scale, float zero_point) const {
        return affine(scale, -zero_point * scale);
    }
    DEVICE Vec8 as_signed(float scale) const {
        // The scale comes last, so that a zero has the sign that it has on the CPU.
        Vec8 x = Codes{{words[0] ^ 0x80808080, words[1] ^ 0x80808080}}.affine(1, -128);
        UNROLLED (int i = 0; i < 8; i++) x[i] *= scale;
        return x;
    }
};

// The codes from weight `at` on, where each SPAN bytes hold 8 / BITS times as many weights, from
// their low bits up.
template <int SPAN, int BITS>
DEVICE Codes packed(const u8* start, u32 at) {
    constexpr u32 WEIGHTS = SPAN * 8 / BITS, MASK = ((1 << BITS) - 1) * 0x01010101u;
    const u8* bytes = start + at / WEIGHTS * SPAN + at % SPAN;
    Codes codes;
    UNROLLED (int i = 0; i < 2; i++) {
        const u32 word = word_at(bytes + 4 * i) | word_at(bytes + 4 * i + 2) << 16;
        codes.words[i] = word >> at % WEIGHTS / SPAN * BITS & MASK;
    }
    return codes;
}

// The same for a string of single bits. The product spreads four of them over four bytes.
DEVICE Codes bit_string(const u8* start, u32 at) {
    const u32 bits = start[at / 8];
    return {{(bits & 15) * 0x204081 & 0x01010101, (bits >> 4) * 0x204081 & 0x01010101}};
}

// Eight weights from `column` on, which is a multiple of 8 and lies in `block`. The types with a byte
// for each weight have yet to be scaled.
DEVICE Vec8 dequantize(QuantType type, const u8* block, u32 column) {
    const u32 at = column % (type < Q2_K ? 32 : 256), run = at / 16;
    Codes codes;
    switch (type) {
        case Q4_0:
            return packed<16, 4>(block + 2, at).centred(f16_at(block), 8);
        case Q4_1:
            return packed<16, 4>(block + 4, at).affine(f16_at(block), f16_at(block + 2));
        case Q5_0:
            codes = packed<16, 4>(block + 6, at).below(bit_string(block + 2, at), 4);
            return codes.centred(f16_at(block), 16);
        case Q5_1:
            codes = packed<16, 4>(block + 8, at).below(bit_string(block + 4, at), 4);
            return codes.affine(f16_at(block), f16_at(block + 2));
        case Q8_0:
            return packed<32, 8>(block + 2, at).as_signed(f16_at(block));
        case Q2_K:
            return packed<32, 2>(block + 16, at)
                .affine(f16_at(block + 80) * (block[run] & 15),
                        -f16_at(block + 82) * (block[run] >> 4));
        case Q3_K: {
            const int low = block[96 + run % 8] >> run / 8 * 4 & 15;
            const int high = block[104 + run % 4] >> run / 4 * 2 & 3;
            codes = packed<32, 2>(block + 32, at).below(packed<32, 1>(block, at), 2);
            return codes.centred(f16_at(block + 108) * ((low | high << 4) - 32), 4);
        }
        case Q4_K:
        case Q5_K: {
            const u32 index = at / 32, middle = block[4 + index], last = block[8 + index];
            const u32 scale = index < 4 ? middle & 63 : (last & 15) | block[index] >> 6 << 4;
            const u32 minimum = index < 4 ? last & 63 : last >> 4 | middle >> 6 << 4;
            codes = packed<32, 4>(block + (type == Q4_K ? 16 : 48), at);
            if (type == Q5_K) codes = codes.below(packed<32, 1>(block + 16, at), 4);
            return codes.affine(f16_at(block) * scale, -f16_at(block + 2) * minimum);
        }
        case Q6_K:
            codes = packed<64, 4>(block, at).below(packed<32, 2>(block + 128, at), 4);
            return codes.centred(f16_at(block + 208) * (signed char)block[192 + run], 32);
        case INT8:
            return packed<8, 8>(block, 0).as_signed(1);
        default: {
            // E5M2 is the high byte of an f16. E4M3's exponent has a bit less, and a bias 8 lower.
            codes = packed<8, 8>(block, 0);
            Vec8 x;
            UNROLLED (int i = 0; i < 8; i++) {
                const u32 e4m3 = (codes[i] + (codes[i] & 0x80)) << 7;
                x[i] = type == FP8_E5M2 ? widen_f16(codes[i] << 8) : 256 * widen_f16(e4m3);
            }
            return x;
        }
    }
}
