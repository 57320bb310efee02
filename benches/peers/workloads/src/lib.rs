//! The synthetic workloads. `../README.md` defines each.

mod block;
mod fill;
mod general;
mod leftovers;
mod memory;
mod peak;
mod plan;
mod scratch;
mod script;
mod small;
mod tail;
mod tensor;

use harness::{KIB, MIB, Meter, Workload};
use script::Script;
use small::Order;

/// A workload that plays a script, with the same script on planned offsets as its limit.
macro_rules! scripted {
    ($name:literal, $script:expr) => {
        Workload::new($name, |meter| $script.play(meter)).with_limit(|meter| $script.play_at_limit(meter))
    };
}

/// A workload on a kernel that cannot move pages for the allocator.
macro_rules! unmovable {
    ($name:literal, $body:path) => {
        Workload::new($name, |meter| {
            harness::forbid_moving_pages();
            $body(meter)
        })
    };
}

macro_rules! long_run {
    ($name:literal, $file:literal) => {
        Workload::new($name, |_| Script::from_trace($file).play_for_long(200))
    };
}

const fn temporaries<const BYTES: usize>(name: &'static str) -> Workload {
    Workload::new(name, |meter| tensor::temporaries(meter, BYTES))
        .with_limit(|meter| tensor::temporaries_at_limit(meter, BYTES))
}

const WORKLOADS: &[Workload] = &[
    scripted!("trace/gpt2_train", Script::from_trace("cpu_gpt2_train.csv")),
    scripted!("trace/resnet18_train", Script::from_trace("cpu_resnet18_train.csv")),
    scripted!("trace/minilm_infer_varlen", Script::from_trace("cpu_minilm_infer_varlen.csv")),
    scripted!("trace/distilgpt2_generate", Script::from_trace("cpu_distilgpt2_generate.csv")),
    scripted!("trace/bert_train_varlen", Script::from_trace("cpu_bert_train_varlen.csv")),
    scripted!("trace/lstm_train_varlen", Script::from_trace("cpu_lstm_train_varlen.csv")),
    scripted!("trace/resnet50_infer_varbatch", Script::from_trace("cpu_resnet50_infer_varbatch.csv")),
    temporaries::<{ 64 * KIB }>("tensor/temporaries_64k"),
    temporaries::<MIB>("tensor/temporaries_1m"),
    temporaries::<{ 16 * MIB }>("tensor/temporaries_16m"),
    temporaries::<{ 64 * MIB }>("tensor/temporaries_64m"),
    temporaries::<{ 256 * MIB }>("tensor/temporaries_256m"),
    scripted!("tensor/inference", tensor::inference()),
    scripted!("tensor/zeroed", tensor::zeroed()),
    Workload::new("tensor/loader", tensor::loader).with_limit(tensor::loader_at_limit),
    Workload::new("tensor/growing_vec", tensor::growing_vec).with_limit(tensor::growing_vec_at_limit),
    Workload::new("sparse/tables", tensor::sparse_tables),
    Workload::new("fill/one_block", |meter| fill::one_block(meter, 1)),
    Workload::new("fill/one_block_4_threads", |meter| fill::one_block(meter, 4)),
    Workload::new("fill/as_made", |meter| fill::as_made(meter, 1, 1)),
    Workload::new("fill/as_made_4_threads", |meter| fill::as_made(meter, 4, 1)),
    Workload::new("fill/made_first", |meter| fill::made_first(meter, |_| {})),
    Workload::new("fill/shuffled", |meter| fill::made_first(meter, fill::shuffle)),
    Workload::new("fill/a_second_later", |meter| fill::made_first(meter, fill::wait)),
    Workload::new("fill/with_zeros", |meter| fill::as_made(meter, 1, 0)),
    Workload::new("fill/by_columns", fill::by_columns),
    Workload::new("scratch/1_thread", |meter| scratch::take_and_drop(meter, 1)),
    Workload::new("scratch/8_threads", |meter| scratch::take_and_drop(meter, 8)),
    Workload::new("scratch/rows_8_threads", scratch::rows),
    Workload::new("service/2_s_apart", |meter| scratch::service(meter, &[2, 2, 2, 2])),
    Workload::new("service/up_to_10_s_apart", |meter| scratch::service(meter, &[3, 10, 5])),
    Workload::new("small/at_once", small::at_once),
    Workload::new("small/lifo", |meter| small::batches(meter, Order::Lifo)),
    Workload::new("small/fifo", |meter| small::batches(meter, Order::Fifo)),
    Workload::new("small/random", |meter| small::batches(meter, Order::Random)),
    Workload::new("general/larson", general::larson),
    Workload::new("general/cross_thread", general::cross_thread),
    Workload::new("general/strings", general::strings),
    Workload::new("general/json", general::json),
    Workload::new("general/btree", general::btree),
    Workload::new("general/server", general::server),
    Workload::new("general/short_threads", general::short_threads),
    Workload::new("general/aligned_64", |meter| general::aligned(meter, 64, 16..=2 * KIB)),
    Workload::new("general/aligned_4096", |meter| general::aligned(meter, 4096, 256..=32 * KIB)),
    Workload::new("spike/large", memory::large_spike),
    Workload::new("spike/small", memory::small_spike),
    Workload::new("peak/kv_cache", peak::kv_cache),
    Workload::new("peak/kv_cache_after_weights", peak::kv_cache_after_weights),
    Workload::new("peak/kv_cache_among_temporaries", peak::kv_cache_among_temporaries),
    Workload::new("peak/spare_capacity", peak::spare_capacity),
    Workload::new("peak/sparse_table", peak::sparse_table),
    Workload::new("peak/sparse_and_dense", peak::sparse_and_dense),
    Workload::new("peak/checkerboard", peak::checkerboard),
    Workload::new("peak/longer_buffers", peak::longer_buffers),
    Workload::new("peak/doubling_vecs", peak::doubling_vecs),
    unmovable!("peak/sparse_and_dense_unmovable", peak::sparse_and_dense),
    unmovable!("peak/checkerboard_unmovable", peak::checkerboard),
    unmovable!("peak/longer_buffers_unmovable", peak::longer_buffers),
    unmovable!("peak/doubling_vecs_unmovable", peak::doubling_vecs),
    Workload::new("trim/survivors", leftovers::survivors),
    Workload::new("trim/sleepers", |meter| leftovers::sleepers(meter, Meter::mark_trimmed)),
    Workload::new("trim/locked", leftovers::locked),
    Workload::new("idle/sleepers", |meter| leftovers::sleepers(meter, Meter::mark_idle)),
    Workload::new("idle/kv_cache_after_spike", |meter| leftovers::after_spike(meter, peak::new_kv_cache)),
    Workload::new("idle/spare_capacity_after_spike", |meter| {
        leftovers::after_spike(meter, peak::new_spare_vecs)
    }),
    long_run!("long/resnet18_train", "cpu_resnet18_train.csv"),
    long_run!("long/minilm_infer_varlen", "cpu_minilm_infer_varlen.csv"),
    long_run!("long/distilgpt2_generate", "cpu_distilgpt2_generate.csv"),
    long_run!("long/bert_train_varlen", "cpu_bert_train_varlen.csv"),
    long_run!("long/lstm_train_varlen", "cpu_lstm_train_varlen.csv"),
    long_run!("long/resnet50_infer_varbatch", "cpu_resnet50_infer_varbatch.csv"),
    Workload::new("startup/trivial", memory::trivial),
    Workload::new("tail/giving_back", tail::giving_back),
    Workload::new("tail/threads_64", tail::many_threads),
    Workload::new("tail/tensors_64_threads", |meter| tail::replacing_tensors(meter, 64)),
    Workload::new("tail/tensors_512_threads", |meter| tail::replacing_tensors(meter, 512)),
];

/// Runs the workload that the command line names, or lists them all.
pub fn main() -> std::process::ExitCode {
    harness::main(WORKLOADS)
}
