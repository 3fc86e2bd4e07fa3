"""Decodes GGUF's block formats in registers. checkpoint/block_decoders describes their fields.

Values are decoded in groups of 16. Every function here takes `block`, which points to the block
that holds a group, `first`, which is where in that block the group starts, and `lane`, which counts
the group's values. They broadcast to [rows, groups, 16], so a scale is decoded once for a group.

Loads have the shape [rows, groups, 1] wherever they can. Triton then gives each thread whole
groups, `lane` is a constant in each register, and choosing by it costs nothing.
"""

import triton
import triton.language as tl


@triton.jit
def _byte(at):
    return tl.load(at).to(tl.int32)


@triton.jit
def signed(byte):
    """Return the lowest byte of an int32 as a signed number, in float32."""
    return (byte << 24 >> 24).to(tl.float32)


@triton.jit
def _word(at):
    return tl.load(at.to(tl.pointer_type(tl.int32)))


@triton.jit
def _choose_byte(word0, word1, word2, word3, index):
    low = tl.where(index < 4, word0, word1)
    high = tl.where(index < 12, word2, word3)
    return tl.where(index < 8, low, high) >> index % 4 * 8


@triton.jit
def _bits_from(low_word, high_word, first_bit):
    both = high_word.to(tl.uint64) << 32 | low_word.to(tl.uint64)
    return (both >> first_bit.to(tl.uint64)).to(tl.int32)


@triton.jit
def load_bytes(at, lane, shift=0):
    """Return 16 neighbouring bytes, less their lowest `shift` bits and with any bits above them.

    A block may start on any byte, so they are cut out of the aligned words that hold them.
    """
    misalignment = at.to(tl.int64).to(tl.int32) & 3
    words = (at - misalignment).to(tl.pointer_type(tl.uint32))
    word0 = tl.load(words)
    word1 = tl.load(words + 1)
    word2 = tl.load(words + 2)
    word3 = tl.load(words + 3)
    word4 = tl.load(words + 4, misalignment != 0, 0)
    first_bit = (8 * misalignment + shift) & 31
    return _choose_byte(
        _bits_from(word0, word1, first_bit),
        _bits_from(word1, word2, first_bit),
        _bits_from(word2, word3, first_bit),
        _bits_from(word3, word4, first_bit),
        lane,
    )


@triton.jit
def _uint16(at):
    return tl.load(at.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def _float16(at):
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def bits_as_float16(bits):
    """Return the float16 that has these bits, in float32."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def fp4_value(code):
    """Return an E2M1 float, by placing its bits in a float16."""
    return bits_as_float16((code & 7) << 9 | (code & 8) << 12) * 16384.0


@triton.jit
def fp8_value(code):
    """Return an E4M3 float in the same way, since cards before sm_89 lack that type."""
    return bits_as_float16((code & 127) << 7 | (code & 128) << 8) * 256.0


@triton.jit
def power_of_two(exponent):
    """Return an E8M0 float."""
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _field(at, index, BITS: tl.constexpr, RUN_BYTES: tl.constexpr):
    """Return field number `index`, counting as `unpack` in block_decoders/fields.py does."""
    run = index // (RUN_BYTES * 8 // BITS)
    shift = index // RUN_BYTES % (8 // BITS) * BITS
    return _byte(at + run * RUN_BYTES + index % RUN_BYTES) >> shift & ((1 << BITS) - 1)


@triton.jit
def _fields(at, first, lane, BITS: tl.constexpr, RUN_BYTES: tl.constexpr):
    """Return a group's fields, where they lie in 16 neighbouring bytes."""
    run = first // (RUN_BYTES * 8 // BITS)
    shift = first // RUN_BYTES % (8 // BITS) * BITS
    return load_bytes(at + run * RUN_BYTES + first % RUN_BYTES, lane, shift) & ((1 << BITS) - 1)


@triton.jit
def _bits(at, first, lane):
    """Return a group's bits, where each value has one in order."""
    return _uint16(at + first // 8) >> lane & 1


@triton.jit
def _scale_and_minimum(block, first):
    """Decode the 6-bit scale and minimum of Q4_K or Q5_K."""
    index = first // 32
    scale_byte = _byte(block + 4 + index % 4)
    minimum_byte = _byte(block + 8 + index % 4)
    low_bits = _byte(block + 12 + index % 4)
    scale = tl.where(index < 4, scale_byte & 63, low_bits & 15 | scale_byte >> 6 << 4)
    minimum = tl.where(index < 4, minimum_byte & 63, low_bits >> 4 | minimum_byte >> 6 << 4)
    return _float16(block) * scale, _float16(block + 2) * minimum


@triton.jit
def _decode_k_quant(block, first, lane, NAME: tl.constexpr):
    if NAME == "Q2_K":
        nibbles = _byte(block + first // 16)
        scale = _float16(block + 80) * (nibbles & 15)
        minimum = _float16(block + 82) * (nibbles >> 4)
        values = _fields(block + 16, first, lane, 2, 32) * scale - minimum
    elif NAME == "Q3_K":
        scale = _field(block + 96, first // 16, 4, 8) | _field(block + 104, first // 16, 2, 4) << 4
        levels = _fields(block + 32, first, lane, 2, 32) | _fields(block, first, lane, 1, 32) << 2
        values = (levels - 4) * (_float16(block + 108) * (scale - 32))
    elif NAME == "Q4_K":
        scale, minimum = _scale_and_minimum(block, first)
        values = _fields(block + 16, first, lane, 4, 32) * scale - minimum
    elif NAME == "Q5_K":
        scale, minimum = _scale_and_minimum(block, first)
        high_bits = _fields(block + 16, first, lane, 1, 32)
        values = (_fields(block + 48, first, lane, 4, 32) | high_bits << 4) * scale - minimum
    else:
        tl.static_assert(NAME == "Q6_K")
        levels = _fields(block, first, lane, 4, 64) | _fields(block + 128, first, lane, 2, 32) << 4
        values = (levels - 32) * (_float16(block + 208) * signed(_byte(block + 192 + first // 16)))
    return values


@triton.jit
def _look_up(codebook, entry, start, lane, ENTRY_LEVELS: tl.constexpr):
    """Return an entry's levels for the four values from `start` on."""
    return signed(_word(codebook + entry * ENTRY_LEVELS + start % ENTRY_LEVELS) >> lane % 4 * 8)


@triton.jit
def _iq4_levels(codebook, indices):
    words = _word(codebook), _word(codebook + 4), _word(codebook + 8), _word(codebook + 12)
    return signed(_choose_byte(words[0], words[1], words[2], words[3], indices))


@triton.jit
def _sign_of_seven(seven_signs, lane):
    """Return a value's sign bit. The eighth makes the number of negative values even."""
    parity = seven_signs ^ seven_signs >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    return (seven_signs | parity << 7) >> lane % 8 & 1


@triton.jit
def _xxs_sign_and_scale(word_at, start, lane):
    """Decode a word of IQ2_XXS or IQ3_XXS."""
    word = _uint16(word_at) | _uint16(word_at + 2) << 16
    seven_signs = word >> 7 * (start % 32 // 8) & 127
    return _sign_of_seven(seven_signs, lane), word >> 28 & 15


@triton.jit
def _decode_signed_codebook(block, codebook, first, start, lane, NAME: tl.constexpr):
    """Decode four values of IQ2 or IQ3, whose codebooks hold magnitudes."""
    octet = start // 8
    quartet = start // 4
    factor = _float16(block)
    if NAME == "IQ2_XXS":
        group = block + 2 + first // 32 * 8
        magnitudes = _look_up(codebook, _byte(group + octet % 4), start, lane, 8)
        is_negative, scale = _xxs_sign_and_scale(group + 4, start, lane)
        factor *= 0.125
    elif NAME == "IQ2_XS":
        word = _uint16(block + 2 + 2 * octet)
        magnitudes = _look_up(codebook, word & 511, start, lane, 8)
        is_negative = _sign_of_seven(word >> 9, lane)
        scale = _field(block + 66, first // 16, 4, 1)
        factor *= 0.125
    elif NAME == "IQ2_S":
        entry = _byte(block + 2 + octet) | _field(block + 66, octet, 2, 1) << 8
        magnitudes = _look_up(codebook, entry, start, lane, 8)
        is_negative = _bits(block + 34, first, lane)
        scale = _field(block + 74, first // 16, 4, 1)
        factor *= 0.125
    elif NAME == "IQ3_XXS":
        magnitudes = _look_up(codebook, _byte(block + 2 + quartet), start, lane, 4)
        is_negative, scale = _xxs_sign_and_scale(block + 66 + first // 32 * 4, start, lane)
        factor *= 0.25
    else:
        tl.static_assert(NAME == "IQ3_S")
        entry = _byte(block + 2 + quartet) | _field(block + 66, quartet, 1, 1) << 8
        magnitudes = _look_up(codebook, entry, start, lane, 4)
        is_negative = _bits(block + 74, first, lane)
        scale = _field(block + 106, first // 32, 4, 1)
    return tl.where(is_negative != 0, -magnitudes, magnitudes) * (factor * (2 * scale + 1))


@triton.jit
def _decode_iq1(block, codebook, first, start, lane, NAME: tl.constexpr):
    octet = start // 8
    if NAME == "IQ1_S":
        word = _uint16(block + 34 + first // 32 * 2)
        entry = _byte(block + 2 + octet) | (word >> 3 * (octet % 4) & 7) << 8
        is_lowered = word >> 15
        factor = _float16(block)
        scale = word >> 12 & 7
    else:
        nibble = _field(block + 32, octet, 4, 1)
        entry = _byte(block + octet) | (nibble & 7) << 8
        is_lowered = nibble >> 3
        low_bits = _byte(block + 49) >> 4 | _byte(block + 51) & 240
        high_bits = _byte(block + 53) >> 4 | _byte(block + 55) & 240
        factor = bits_as_float16(low_bits | high_bits << 8)
        scale = _uint16(block + 48 + first // 64 * 2) >> 3 * (first // 16 % 4) & 7
    levels = _look_up(codebook, entry, start, lane, 8) + (0.125 - 0.25 * is_lowered)
    return levels * (factor * (2 * scale + 1))


@triton.jit
def _decode_codebook(block, codebook, first, lane, NAME: tl.constexpr):
    """Decode IQ1, IQ2 or IQ3 in runs of four values, which share a word of the codebook."""
    values = tl.zeros((block.shape[0], block.shape[1], 16), tl.float32)
    for quarter in tl.static_range(4):
        start = first + 4 * quarter
        if NAME == "IQ1_S" or NAME == "IQ1_M":
            four = _decode_iq1(block, codebook, first, start, lane, NAME)
        else:
            four = _decode_signed_codebook(block, codebook, first, start, lane, NAME)
        values = tl.where(lane // 4 == quarter, four, values)
    return values


@triton.jit
def _decode_tq1_0(block, first, lane):
    """Decode three runs of bytes, which hold 160, 80 and 16 digits of base three."""
    index = first + lane
    byte = tl.where(first < 160, index % 32, tl.where(first < 240, 32 + lane, 48 + lane % 4))
    digit = tl.where(first < 160, index // 32, tl.where(first < 240, index // 16 - 10, lane // 4))
    power = tl.where(digit == 4, 81, tl.where(digit >= 2, 9, 1) * (1 + 2 * (digit % 2)))
    levels = (_byte(block + byte) * power & 255) * 3 >> 8
    return (levels - 1) * _float16(block + 52)


@triton.jit
def decode_block(block, codebook, first, lane, NAME: tl.constexpr):
    """Return groups of values in float32. `NAME` is one of `FORMATS` in ggml_blocks.py."""
    if NAME == "F32":
        values = tl.load(block.to(tl.pointer_type(tl.float32)) + lane)
    elif NAME == "F16":
        values = tl.load(block.to(tl.pointer_type(tl.float16)) + lane).to(tl.float32)
    elif NAME == "BF16":
        values = tl.load(block.to(tl.pointer_type(tl.bfloat16)) + lane).to(tl.float32)
    elif NAME == "F8_E4M3":
        values = fp8_value(load_bytes(block, lane))
    elif NAME == "Q8_0":
        values = signed(load_bytes(block + 2 + first, lane)) * _float16(block)
    elif NAME == "Q4_0":
        values = (_fields(block + 2, first, lane, 4, 16) - 8) * _float16(block)
    elif NAME == "Q4_1":
        values = _fields(block + 4, first, lane, 4, 16) * _float16(block) + _float16(block + 2)
    elif NAME == "Q5_0":
        levels = _fields(block + 6, first, lane, 4, 16) | _bits(block + 2, first, lane) << 4
        values = (levels - 16) * _float16(block)
    elif NAME == "Q5_1":
        levels = _fields(block + 8, first, lane, 4, 16) | _bits(block + 4, first, lane) << 4
        values = levels * _float16(block) + _float16(block + 2)
    elif NAME == "Q1_0":
        values = (2 * _bits(block + 2, first, lane) - 1) * _float16(block)
    elif NAME == "Q2_0":
        word = _uint16(block + 2 + first // 4) | _uint16(block + 4 + first // 4) << 16
        values = ((word >> 2 * lane & 3) - 1) * _float16(block)
    elif NAME == "TQ1_0":
        values = _decode_tq1_0(block, first, lane)
    elif NAME == "TQ2_0":
        values = (_fields(block, first, lane, 2, 32) - 1) * _float16(block + 64)
    elif NAME == "MXFP4":
        values = fp4_value(_fields(block + 1, first, lane, 4, 16)) * power_of_two(_byte(block))
    elif NAME == "NVFP4":
        scale_code = _byte(block + first // 16) & 127
        scale = tl.where(scale_code == 127, 0.0, fp8_value(scale_code))
        word = tl.where(lane % 8 < 4, _word(block + 4 + first // 2), _word(block + 8 + first // 2))
        values = fp4_value(word >> (lane % 4 * 8 + lane // 8 * 4)) * scale
    elif NAME == "IQ4_NL":
        levels = _iq4_levels(codebook, _fields(block + 2, first, lane, 4, 16))
        values = levels * _float16(block)
    elif NAME == "IQ4_XS":
        scale = _field(block + 4, first // 32, 4, 1) | _field(block + 2, first // 32, 2, 1) << 4
        levels = _iq4_levels(codebook, _fields(block + 8, first, lane, 4, 16))
        values = levels * (_float16(block) * (scale - 32))
    elif codebook is not None:
        values = _decode_codebook(block, codebook, first, lane, NAME)
    else:
        values = _decode_k_quant(block, first, lane, NAME)
    return values
