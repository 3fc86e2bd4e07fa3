// Attention over paged keys and values. It takes a block of keys at a time, with an online softmax,
// so no matrix of scores is ever built.
#include <type_traits>
#include <vector>

#include "attention_single.h"
#include "attention_tiled.h"
#include "threads.h"

namespace {

// Some of the queries that use one head's keys in one span, numbered as attend_tiles says.
struct Task {
    int32_t span;
    int32_t kv_head;
    int32_t first_query;
    int32_t num_queries;
};

INLINE std::vector<Task> cut_into_tasks(const Attention& args, i64 group_size) {
    std::vector<Task> tasks;
    for (int32_t span = 0; span < args.spans; span++) {
        i64 tokens = args.span_starts[span + 1] - args.span_starts[span];
        i64 queries = tokens * group_size;
        bool use_tiles = tokens > 1 && queries >= TILE_TOKENS / 2;
        i64 step = use_tiles ? TASK_TILES * TILE_TOKENS : 1;
        for (int32_t kv_head = 0; kv_head < args.kv_heads; kv_head++) {
            // The last queries see the most keys, so they start first.
            for (int32_t first = (queries - 1) / step * step; first >= 0; first -= step) {
                tasks.push_back({span, kv_head, first, int32_t(std::min(step, queries - first))});
            }
        }
    }
    return tasks;
}

}  // namespace

EXPORT void outsize_attention(const Workspace* workspace, const Attention* attention) {
    const Attention& args = *attention;
    i64 group_size = args.heads / args.kv_heads;
    std::vector<Task> tasks = cut_into_tasks(args, group_size);
    with_type(args.dtype, [&](auto type) {
        workspace->run(tasks.size(), [&](i64 index, float* scratch) {
            auto [span, kv_head, first_query, num_queries] = tasks[index];
            KvHead<decltype(type)> kv{args, span, kv_head};
            if (num_queries == 1) {
                i64 token = args.span_starts[span] + first_query / group_size;
                i64 head = kv_head * group_size + first_query % group_size;
                return attend_single(kv, token, head, scratch);
            }
            if constexpr (HAS_PAIRS && std::is_same_v<decltype(type), bf16>) {
                if (args.key_dim % 2 == 0) {
                    return attend_tiles<true>(kv, first_query, num_queries, scratch);
                }
            }
            attend_tiles<false>(kv, first_query, num_queries, scratch);
        });
    });
}
