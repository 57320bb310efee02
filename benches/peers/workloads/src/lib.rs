//! The synthetic workloads. `../README.md` defines each.

mod block;
mod general;
mod memory;
mod plan;
mod script;
mod small;
mod tail;
mod tensor;

use harness::{KIB, MIB, Workload};
use script::Script;
use small::Order;

/// A workload that plays a script, with the same script on planned offsets as its limit.
macro_rules! scripted {
    ($name:literal, $script:expr) => {
        Workload::new($name, |meter| $script.play(meter)).with_limit(|meter| $script.play_at_limit(meter))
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
    Workload::new("small/at_once", small::at_once),
    Workload::new("small/lifo", |meter| small::batches(meter, Order::Lifo)),
    Workload::new("small/fifo", |meter| small::batches(meter, Order::Fifo)),
    Workload::new("small/random", |meter| small::batches(meter, Order::Random)),
    Workload::new("general/larson", general::larson),
    Workload::new("general/cross_thread", general::cross_thread),
    Workload::new("general/strings", general::strings),
    Workload::new("general/json", general::json),
    Workload::new("general/btree", general::btree),
    Workload::new("general/short_threads", general::short_threads),
    Workload::new("general/aligned_64", |meter| general::aligned(meter, 64, 16..=2 * KIB)),
    Workload::new("general/aligned_4096", |meter| general::aligned(meter, 4096, 256..=32 * KIB)),
    Workload::new("spike/large", memory::large_spike),
    Workload::new("spike/small", memory::small_spike),
    Workload::new("startup/trivial", memory::trivial),
    Workload::new("tail/giving_back", tail::giving_back),
    Workload::new("tail/threads_64", tail::many_threads),
];

/// Runs the workload that the command line names, or lists them all.
pub fn main() -> std::process::ExitCode {
    harness::main(WORKLOADS)
}
