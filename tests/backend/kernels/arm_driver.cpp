// Multiplies by the quantized weights that arm_check.py sends, and writes out the products.
#include <cstdio>
#include <cstdlib>

#include "quantized.cpp"

template <class T> bool read_items(T* to, i64 count) {
    return std::fread(to, sizeof(T), count, stdin) == (size_t)count;
}

int main() {
    Workspace workspace{(char*)std::aligned_alloc(4096, SHARED_BYTES + THREAD_BYTES), 1, NO_TOKENS,
                        SHARED_BYTES, 0};
    struct {
        i64 memory_bytes, x_offset, x_dtype, tokens;
        QuantizedWeight weight;
    } call;
    while (read_items(&call, 1)) {
        std::vector<char> memory(call.memory_bytes);
        read_items(memory.data(), call.memory_bytes);
        // Each pointer comes as an offset in `memory`, or as null.
        QuantizedWeight& weight = call.weight;
        for (const char** pointer :
             {&weight.data, (const char**)&weight.codebook, &weight.factor, &weight.groups.scales,
              &weight.groups.zeros, &weight.groups.index}) {
            if (*pointer) *pointer = memory.data() + (i64)*pointer;
        }
        std::vector<float> out(call.tokens * weight.outputs);
        outsize_matmul_blocks(&workspace, &weight, memory.data() + call.x_offset, call.x_dtype,
                              weight.inputs, 1, call.tokens, (char*)out.data(), FLOAT32,
                              weight.outputs, nullptr, 0, 0);
        std::fwrite(out.data(), sizeof(float), out.size(), stdout);
        std::fflush(stdout);
    }
}
