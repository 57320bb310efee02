//! The JSON Lines form of an operator trace, version 1.

use std::io::{self, BufWriter, Read, Write};

use serde::Serialize;
use smallvec::SmallVec;

use super::dtype::Dtype;
use super::json_line::{Line, Slot};
use super::{Kind, OpTrace, Output, Role};
use crate::trace::input::{BARE_CR, BINARY, Cause, Lines};
use crate::trace::text::{Plain, Quoted};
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
    let (mut line, mut json) = (Line::default(), serde_json::Deserializer::from_str(text.trim_ascii_end()));
    line.fill(&mut json).and_then(|()| json.end()).map_err(|error| explain(text, &error))?;
    let op = line.op.as_deref().ok_or("the key \"op\" is missing")?;
    trace.begin(number, op, line.cost_ns.map(|cost| cost.0))?;
    // A misspelt key would otherwise pass for an extra one, and leave the line without effect.
    match Kind::of(op).0 {
        Kind::Del | Kind::Clear if !line.inputs.given => return Err(format!("`{op}` needs \"inputs\"")),
        Kind::Argument if !line.outputs.given => return Err(format!("`{op}` needs \"outputs\"")),
        _ if line.input.is_some() && !line.inputs.given => return Err(misspelt("inputs")),
        _ if line.output.is_some() && !line.outputs.given => return Err(misspelt("outputs")),
        _ => {}
    }
    for input in &line.inputs.items {
        trace.input(trace.find(input)?)?;
    }
    for output in &line.outputs.items {
        let name = output.name.as_deref().ok_or("an output has no \"name\"")?;
        let lacks = |key| format!("tensor {} has no \"{key}\"", Quoted(name));
        if !output.shape.given {
            return Err(lacks("shape"));
        }
        let shape: SmallVec<[u64; 6]> = output.shape.items.iter().map(|extent| extent.0).collect();
        let dtype = Dtype::parse(output.dtype.as_deref().ok_or_else(|| lacks("dtype"))?)?;
        let alias_of = output.alias_of.as_deref().map(|base| trace.find(base)).transpose()?;
        if alias_of.is_none() && output.alias.or(output.aliasof).is_some() {
            return Err(misspelt("alias_of"));
        }
        let mutates = output.mutates.unwrap_or_else(|| alias_of.is_some() && is_in_place(op));
        trace.output(&Output {
            name,
            shape: &shape,
            dtype,
            device: output.device.as_deref(),
            role: output.role.as_ref().and_then(|role| role.as_str()).map_or(Role::Activation, Role::of),
            alias_of,
            mutates,
        })?;
    }
    Ok(())
}

fn misspelt(key: &str) -> Cause {
    format!("a key is nearly \"{key}\", and would have no effect; spell it so, or rename it")
}

/// Whether PyTorch would call this operator in-place: `relu_`, or `aten.add_.Tensor`.
pub(super) fn is_in_place(operator: &str) -> bool {
    operator.ends_with('_') || operator.contains("_.")
}

/// The parser's message, without its line number: it sees one line at a time.
fn explain(text: &str, error: &serde_json::Error) -> Cause {
    if text.contains('\0') {
        return BINARY.into();
    }
    if text.trim() == "{" || text.trim_start().starts_with('[') {
        return "expected one JSON object a line, found one JSON document; `jq -c` can split it".into();
    }
    if !text.trim_start().starts_with('{') {
        let is_csv = text.to_ascii_lowercase().contains("event");
        let hint = if is_csv { "; an allocation trace is for `replay`" } else { "" };
        return format!("expected one JSON object a line, found {}{hint}", Quoted(text.trim()));
    }
    if text.trim_ascii().contains("}\r{") {
        return BARE_CR.into();
    }
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(message.as_str(), |(message, _)| message);
    format!("{:.200}, at column {}", Plain(message), error.column())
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
    role: Option<&'a str>,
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
                role: storage.role.name().filter(|_| !is_alias),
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
