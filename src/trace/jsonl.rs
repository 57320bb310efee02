//! The JSON Lines form of an operator trace, version 1.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, BufWriter, Read, Write};

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use smallvec::SmallVec;

use super::dtype::Dtype;
use super::input::{Cause, Lines};
use super::operators::{Kind, OpTrace, Output};
use super::text::{Plain, Quoted};
use crate::{Error, Result};

pub(super) fn read(reader: &mut dyn Read) -> Result<OpTrace> {
    let mut lines = Lines::new(reader);
    let mut trace = OpTrace::default();
    while let Some((number, text)) = lines.next()? {
        add(&mut trace, number, text).map_err(|cause| Error::format(Some(number.into()), cause))?;
    }
    if trace.is_empty() {
        return Err(Error::format(Some(1), "the trace is empty"));
    }
    Ok(trace)
}

fn add(trace: &mut OpTrace, number: u32, text: &[u8]) -> Result<(), Cause> {
    let text = str::from_utf8(text).map_err(|_| "the line is not UTF-8 text")?;
    let line: Line<'_> =
        serde_json::from_str(text.trim_ascii_end()).map_err(|error| explain(text, &error))?;
    let op = line.op.as_deref().ok_or("the key \"op\" is missing")?;
    trace.begin(number, op, line.cost_ns.map(|cost| cost.0))?;
    // A misspelt key would otherwise pass for an extra one, and leave the line without effect.
    match Kind::of(op).0 {
        Kind::Del | Kind::Clear if line.inputs.is_none() => return Err(format!("`{op}` needs \"inputs\"")),
        Kind::Argument if line.outputs.is_none() => return Err(format!("`{op}` needs \"outputs\"")),
        _ => {}
    }
    for input in line.inputs.iter().flat_map(|inputs| &inputs.0) {
        trace.input(trace.find(input)?)?;
    }
    for output in line.outputs.iter().flat_map(|outputs| &outputs.0) {
        let name = output.name.as_deref().ok_or("an output has no \"name\"")?;
        let lacks = |key| format!("tensor {} has no \"{key}\"", Quoted(name));
        let extents = &output.shape.as_ref().ok_or_else(|| lacks("shape"))?.0;
        let shape: SmallVec<[u64; 6]> = extents.iter().map(|extent| extent.0).collect();
        let dtype = Dtype::parse(output.dtype.as_deref().ok_or_else(|| lacks("dtype"))?)?;
        let alias_of = output.alias_of.as_deref().map(|base| trace.find(base)).transpose()?;
        let mutates = output.mutates.unwrap_or_else(|| alias_of.is_some() && is_in_place(op));
        trace.output(&Output {
            name,
            shape: &shape,
            dtype,
            device: output.device.as_deref(),
            alias_of,
            mutates,
        })?;
    }
    Ok(())
}

/// Whether PyTorch would call this operator in-place: `relu_`, or `aten.add_.Tensor`.
pub(super) fn is_in_place(operator: &str) -> bool {
    operator.ends_with('_') || operator.contains("_.")
}

/// The parser's message, without its line number: it sees one line at a time.
fn explain(text: &str, error: &serde_json::Error) -> Cause {
    if !text.trim_start().starts_with('{') {
        let is_csv = text.to_ascii_lowercase().contains("event");
        let hint = if is_csv { "; an allocation trace is for `replay`" } else { "" };
        return format!("expected one JSON object a line, found {}{hint}", Quoted(text.trim()));
    }
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(message.as_str(), |(message, _)| message);
    format!("{:.200}, at column {}", Plain(message), error.column())
}

/// Declares a JSON object whose keys are optional, come in any order and letter case, and may be
/// among others. serde's derive matches case exactly, and would skip `ALIAS_OF` as an extra key.
macro_rules! object {
    ($name:ident, $expecting:literal, { $($key:ident: $value:ty),* $(,)? }) => {
        #[derive(Default)]
        struct $name<'a> {
            $($key: Option<$value>),*
        }

        impl<'a> Deserialize<'a> for $name<'a> {
            fn deserialize<D: Deserializer<'a>>(json: D) -> Result<Self, D::Error> {
                json.deserialize_map(Self::default())
            }
        }

        impl<'a> Visitor<'a> for $name<'a> {
            type Value = Self;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str($expecting)
            }

            fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
                while let Some(key) = map.next_key::<Text<'a>>()? {
                    $(if key.eq_ignore_ascii_case(stringify!($key)) {
                        if self.$key.is_some() {
                            return Err(de::Error::duplicate_field(stringify!($key)));
                        }
                        self.$key = map.next_value()?;
                        continue;
                    })*
                    map.next_value::<IgnoredAny>()?;
                }
                Ok(self)
            }
        }
    };
}

object!(Line, "an operator as an object", {
    op: Text<'a>,
    inputs: List<Text<'a>, 4>,
    outputs: List<Described<'a>, 1>,
    cost_ns: Cost,
});

object!(Described, "an output as an object with name, shape and dtype", {
    name: Text<'a>,
    shape: List<Extent, 4>,
    dtype: Text<'a>,
    alias_of: Text<'a>,
    device: Text<'a>,
    mutates: bool,
});

/// A string without stray spaces, borrowed from the line unless it has escapes.
#[derive(Deserialize)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl std::ops::Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        self.0.trim_ascii()
    }
}

/// An array that allocates only beyond `N` items.
struct List<T, const N: usize>(SmallVec<[T; N]>);

impl<'a, T: Deserialize<'a>, const N: usize> Deserialize<'a> for List<T, N> {
    fn deserialize<D: Deserializer<'a>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_seq(Self(SmallVec::new()))
    }
}

impl<'a, T: Deserialize<'a>, const N: usize> Visitor<'a> for List<T, N> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<S: SeqAccess<'a>>(mut self, mut items: S) -> Result<Self, S::Error> {
        while let Some(item) = items.next_element()? {
            self.0.push(item);
        }
        Ok(self)
    }
}

/// A number that is not negative. One with a fraction is rounded if `ROUND`, and refused otherwise.
struct Number<const ROUND: bool>(u64);
type Extent = Number<false>;
type Cost = Number<true>;

impl<'a, const ROUND: bool> Deserialize<'a> for Number<ROUND> {
    fn deserialize<D: Deserializer<'a>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_u64(Self(0))
    }
}

impl<const ROUND: bool> Visitor<'_> for Number<ROUND> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if ROUND { "nanoseconds from 0 up" } else { "a dimension: a whole number below 2^64" })
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self, E> {
        Ok(Self(number))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self, E> {
        let exact = 0.0..=(1u64 << f64::MANTISSA_DIGITS) as f64;
        if exact.contains(&number) && (ROUND || number.fract() == 0.0) {
            return Ok(Self(number.round() as u64));
        }
        Err(E::invalid_value(de::Unexpected::Float(number), &self))
    }
}

#[derive(Serialize)]
struct WrittenLine<'a> {
    op: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    inputs: Option<Vec<&'a str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    outputs: Option<Vec<WrittenOutput<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cost_ns: Option<u64>,
}

#[derive(Serialize)]
struct WrittenOutput<'a> {
    name: &'a str,
    shape: &'a [u64],
    dtype: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    alias_of: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mutates: Option<bool>,
}

pub(super) fn write(trace: &OpTrace, writer: &mut dyn Write) -> io::Result<()> {
    let mut out = BufWriter::new(writer);
    for op in &trace.ops {
        let name = trace.op_name(op);
        let describe = |tensor: u32| {
            let (entry, storage) = (&trace.tensors[tensor as usize], trace.storage_of(tensor));
            let (device, is_alias) = (trace.devices.get(storage.device.into()), storage.owner != tensor);
            WrittenOutput {
                name: trace.tensor_name(tensor),
                shape: trace.shape(tensor),
                dtype: entry.dtype.name(),
                device: (!is_alias && device != "cpu").then_some(device),
                alias_of: is_alias.then(|| trace.tensor_name(entry.base)),
                mutates: (entry.mutates || is_alias && is_in_place(name)).then_some(entry.mutates),
            }
        };
        let inputs = trace.inputs(op);
        let has_inputs = !inputs.is_empty() || matches!(op.kind, Kind::Del | Kind::Clear);
        let has_outputs = !op.outputs.is_empty() || op.kind == Kind::Argument;
        let line = WrittenLine {
            op: name,
            inputs: has_inputs.then(|| inputs.iter().map(|&input| trace.tensor_name(input)).collect()),
            outputs: has_outputs.then(|| op.outputs.clone().map(describe).collect()),
            cost_ns: op.cost_ns,
        };
        serde_json::to_writer(&mut out, &line)?;
        out.write_all(b"\n")?;
    }
    out.flush()
}
