//! pprof's format: a protocol buffer, compressed. The messages have only the fields that we write.

use std::collections::HashMap;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

use super::names::Line as Call;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    /// Other messages name these by their index.
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    period: u64,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(uint32, tag = "2")]
    number: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

#[derive(Default)]
struct Builder<'a> {
    profile: Profile,
    strings: HashMap<&'a str, u64>,
    locations: HashMap<&'a Call, u64>,
}

impl<'a> Builder<'a> {
    fn string(&mut self, text: &'a str) -> u64 {
        *self.strings.entry(text).or_insert_with(|| {
            self.profile.strings.push(text.into());
            self.profile.strings.len() as u64 - 1
        })
    }

    fn value_type(&mut self, [name, unit]: [&'a str; 2]) -> ValueType {
        ValueType { name: self.string(name), unit: self.string(unit) }
    }

    fn location(&mut self, call: &'a Call) -> u64 {
        if let Some(&id) = self.locations.get(call) {
            return id;
        }
        let (id, name, file) =
            (self.locations.len() as u64 + 1, self.string(&call.function), self.string(&call.file));
        self.profile.functions.push(Function { id, name, file });
        self.profile.locations.push(Location { id, lines: vec![Line { function: id, number: call.number }] });
        self.locations.insert(call, id);
        id
    }
}

pub fn write(profile: &super::Profile, out: impl Write) -> io::Result<()> {
    let mut builder = Builder::default();
    builder.string("");
    let types = [
        ["peak_objects", "count"],
        ["peak_space", "bytes"],
        ["inuse_objects", "count"],
        ["inuse_space", "bytes"],
    ];
    builder.profile.sample_types = types.map(|names| builder.value_type(names)).into();
    builder.profile.default_sample_type = builder.string("peak_space");
    builder.profile.period_type = Some(builder.value_type(["space", "bytes"]));
    builder.profile.period = profile.interval as u64;
    for (stack, held) in &profile.stacks {
        let locations = stack.iter().map(|call| builder.location(call)).collect();
        let values = held.iter().flat_map(|held| [held.blocks.round() as u64, held.bytes]).collect();
        builder.profile.samples.push(Sample { locations, values });
    }
    let mut out = GzEncoder::new(out, Compression::fast());
    out.write_all(&builder.profile.encode_to_vec())?;
    out.try_finish()
}
