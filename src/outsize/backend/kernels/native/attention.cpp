// Attention over paged keys and values. It takes a block of keys at a time, with an online softmax,
// so no matrix of scores is ever built.
#include <type_traits>
#include <vector>

#include "attention_single.h"
#include "attention_tiled.h"
#include "threads.h"

namespace {

constexpr i64 MIN_TILED_KEYS = 2 * BLOCK_KEYS;  // A lone token's heads fill a tile from here up.
constexpr i64 MIN_PART_KEYS = 4 * BLOCK_KEYS;
constexpr i64 TASKS_PER_THREAD = 2;

INLINE i64 count_keys(const Attention& args, i64 token) {
    return args.last_keys[token] + 1 - args.first_keys[token];
}

INLINE std::vector<Task> cut_into_tasks(const Attention& args, i64 group_size, i64 threads) {
    std::vector<Task> tasks;
    for (int32_t span = 0; span < args.spans; span++) {
        i64 first_token = args.span_starts[span];
        i64 tokens = args.span_starts[span + 1] - first_token;
        i64 queries = tokens * group_size;
        bool use_tiles = queries >= TILE_TOKENS / 2 &&
                         (tokens > 1 || count_keys(args, first_token) >= MIN_TILED_KEYS);
        i64 tiles = ceil_div(queries, TILE_TOKENS) * args.kv_heads * args.spans;
        i64 task_tiles = tokens > 1 ? std::clamp<i64>(tiles / threads, 1, TASK_TILES) : TASK_TILES;
        i64 step = use_tiles ? task_tiles * TILE_TOKENS : 1;
        for (int32_t kv_head = 0; kv_head < args.kv_heads; kv_head++) {
            // The last queries see the most keys, so they start first.
            for (int32_t first = (queries - 1) / step * step; first >= 0; first -= step) {
                tasks.push_back({span, kv_head, first, int32_t(std::min(step, queries - first))});
            }
        }
    }
    return tasks;
}

// A decoding token with few heads of keys gives too few tasks for the threads. So this cuts the keys
// of such tasks into parts, whose results are in the shared memory until merge_parts joins them.
INLINE std::vector<Task> split_keys(const Workspace& workspace, const Attention& args,
                                    const std::vector<Task>& tasks) {
    i64 wanted_parts = ceil_div(TASKS_PER_THREAD * workspace.threads, tasks.size());
    // ALiBi measures distances from a query's last key, which a part does not have.
    if (workspace.threads == 1 || wanted_parts == 1 || args.slopes) return tasks;
    std::vector<Task> parts;
    i64 used_floats = 0;
    for (Task task : tasks) {
        i64 token = args.span_starts[task.span];
        i64 keys = count_keys(args, token);
        i64 part_floats = task.num_queries * (args.value_dim + 1);
        i64 parts_that_fit = (SHARED_BYTES / 4 - used_floats) / part_floats;
        i64 num_parts = std::min({wanted_parts, keys / MIN_PART_KEYS, parts_that_fit});
        bool is_lone_token = args.span_starts[task.span + 1] == token + 1;
        if (!is_lone_token || task.num_queries == 1 || num_parts < 2) {
            parts.push_back(task);
            continue;
        }
        workspace.token_layout = NO_TOKENS;
        for (i64 part = 0; part < num_parts; part++, used_floats += part_floats) {
            task.first_key = args.first_keys[token] + keys * part / num_parts;
            task.last_key = args.first_keys[token] + keys * (part + 1) / num_parts - 1;
            task.partial = workspace.shared() + used_floats;
            parts.push_back(task);
        }
    }
    return parts;
}

// Writes the outputs of one task that was cut into `num_parts`, weighting each by its softmax's sum.
template <class T> void merge_parts(const Attention& args, const Task* parts, i64 num_parts) {
    i64 token = args.span_starts[parts->span];
    i64 first_head = parts->kv_head * (args.heads / args.kv_heads) + parts->first_query;
    for (i64 query = 0; query < parts->num_queries; query++) {
        auto partial = [&](i64 part) { return parts[part].partial + query * (args.value_dim + 1); };
        float max_log_sum = NO_SCORE;
        for (i64 part = 0; part < num_parts; part++) {
            max_log_sum = std::max(max_log_sum, partial(part)[args.value_dim]);
        }
        float weight_sum = 0;
        for (i64 part = 0; part < num_parts; part++) {
            float& weight = partial(part)[args.value_dim];
            weight = std::exp(weight - max_log_sum);
            weight_sum += weight;
        }
        i64 row = token * args.heads + first_head + query;
        for (i64 dim = 0; dim < args.value_dim; dim += LANES) {
            i64 left = args.value_dim - dim;
            vec total = {};
            for (i64 part = 0; part < num_parts; part++) {
                total += partial(part)[args.value_dim] * load(partial(part) + dim, left);
            }
            store((T*)args.out + row * args.value_dim + dim, total / weight_sum, left);
        }
        if (args.log_sums) args.log_sums[row] = max_log_sum + std::log(weight_sum);
    }
}

template <class T> void run_task(const Attention& args, const Task& task, float* scratch) {
    KvHead<T> kv{args, task.span, task.kv_head};
    if (task.num_queries == 1) {
        i64 group_size = args.heads / args.kv_heads;
        i64 token = args.span_starts[task.span] + task.first_query / group_size;
        i64 head = task.kv_head * group_size + task.first_query % group_size;
        return attend_single(kv, token, head, scratch);
    }
    if constexpr (HAS_PAIRS && std::is_same_v<T, bf16>) {
        if (args.key_dim % 2 == 0) return attend_tiles<true>(kv, task, scratch);
    }
    attend_tiles<false>(kv, task, scratch);
}

}  // namespace

EXPORT void outsize_attention(const Workspace* workspace, const Attention* attention) {
    const Attention& args = *attention;
    std::vector<Task> tasks = cut_into_tasks(args, args.heads / args.kv_heads, workspace->threads);
    if (tasks.empty()) return;
    tasks = split_keys(*workspace, args, tasks);
    with_type(args.dtype, [&](auto type) {
        using T = decltype(type);
        workspace->run(tasks.size(), [&](i64 index, float* scratch) {
            run_task<T>(args, tasks[index], scratch);
        });
        for (size_t first = 0, last = 0; first < tasks.size(); first = ++last) {
            if (!tasks[first].partial) continue;
            i64 last_key = args.last_keys[args.span_starts[tasks[first].span]];
            while (tasks[last].last_key < last_key) last++;
            merge_parts<T>(args, &tasks[first], last + 1 - first);
        }
    });
}
