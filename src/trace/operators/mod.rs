//! Operator traces, kept as flat tables of operators, tensors and storages.

mod builder;
mod dtype;
mod estimate;
mod fit;
mod inspect;
mod json_line;
mod jsonl;
mod remat;
mod rules;
mod view;

use std::io::{Read, Write};
use std::ops::Range;
use std::path::Path;

pub use builder::{Symbol, TraceBuilder};
use dtype::Dtype;
pub use estimate::{Change, Estimate};
pub use fit::{Fit, Shortfall};
pub use inspect::{Operator, TensorInfo};
pub use rules::Rule;

use crate::Result;
use crate::trace::input::{self, Cause, MAX_LINES};
use crate::trace::kind;
use crate::trace::names::Names;
use crate::trace::text::Quoted;

/// The most dimensions of a tensor.
const MAX_RANK: usize = 64;
/// The most devices in a trace. Each gets its own estimate.
const MAX_DEVICES: usize = 1024;
/// The most tensors, inputs or dimensions in a trace. Keeps every index within 32 bits.
const MAX_ENTRIES: usize = 10 * MAX_LINES as usize;

/// What a line does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// Its outputs come from the caller, who also holds them.
    Argument,
    /// It reads its inputs and makes its outputs.
    Compute,
    /// The program drops its inputs' names.
    Del,
    /// The caller lets go of its inputs, which are arguments.
    Clear,
}

impl Kind {
    /// An operator's kind, and its name with a keyword in lower case.
    fn of(operator: &str) -> (Self, &str) {
        let keywords = [(Self::Del, "del"), (Self::Argument, "argument"), (Self::Clear, "clear")];
        let found = keywords.into_iter().find(|(_, keyword)| keyword.eq_ignore_ascii_case(operator));
        found.unwrap_or((Self::Compute, operator))
    }
}

/// One line of the trace, `del` and the like included.
#[derive(Clone, Debug)]
struct Op {
    pub kind: Kind,
    pub line: u32,
    pub cost_ns: Option<u64>,
    /// The tensors that it defines.
    pub outputs: Range<u32>,
    inputs: Range<u32>,
    name: u32,
}

/// A name for a storage. Tensors are numbered in order of definition.
#[derive(Clone, Debug)]
struct Tensor {
    pub storage: u32,
    /// The tensor that it is an alias of, or its own number if it owns its storage.
    pub base: u32,
    /// Its operator wrote it in place, so the storage's earlier value is gone.
    pub mutates: bool,
    pub dtype: Dtype,
    shape_start: u32,
    rank: u8,
    /// The program has not deleted it.
    named: bool,
    caller: Caller,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Caller {
    NeverHeld,
    Holds,
    Cleared,
}

/// A block of memory. Storages are numbered in order of creation.
#[derive(Clone, Debug)]
struct Storage {
    pub bytes: u64,
    pub device: u16,
    pub role: Role,
    /// The tensor that it was made for. Every other tensor on it is an alias.
    pub owner: u32,
    /// The index of the operator that made it.
    pub made_by: u32,
    /// The index of the `del` or `clear` that freed it, or `u32::MAX` if it is live at the end.
    pub freed_by: u32,
    /// Its undeleted names, plus the caller's holds.
    references: u32,
}

/// What a tensor is for, as far as its trace says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A model's parameter or buffer.
    Weight,
    /// A weight's gradient.
    Gradient,
    /// An optimizer's state, and what it makes during its update.
    Optimizer,
    /// All the rest.
    Activation,
}

impl Role {
    /// The names of all but the last.
    const NAMED: [(Self, &str); 3] =
        [(Self::Weight, "weight"), (Self::Gradient, "gradient"), (Self::Optimizer, "optimizer")];

    fn of(name: &str) -> Self {
        let found = Self::NAMED.iter().find(|(_, known)| known.eq_ignore_ascii_case(name.trim()));
        found.map_or(Self::Activation, |&(role, _)| role)
    }

    fn name(self) -> Option<&'static str> {
        Self::NAMED.get(self as usize).map(|&(_, name)| name)
    }
}

/// An output, as a reader or builder describes it.
#[derive(Clone, Copy)]
struct Output<'a> {
    pub name: &'a str,
    pub shape: &'a [u64],
    pub dtype: Dtype,
    pub device: Option<&'a str>,
    pub role: Role,
    pub alias_of: Option<u32>,
    pub mutates: bool,
}

impl<'a> Output<'a> {
    /// New storage on the `cpu`.
    fn new(name: &'a str, shape: &'a [u64], dtype: Dtype) -> Self {
        Self { name, shape, dtype, device: None, role: Role::Activation, alias_of: None, mutates: false }
    }
}

/// The operators of a program, with the tensors that each reads and makes.
///
/// ```
/// use tensorheap::trace::OpTrace;
///
/// let jsonl = r#"
/// {"op":"argument","outputs":[{"name":"x","shape":[8,128],"dtype":"f32"}]}
/// {"op":"relu","inputs":["x"],"outputs":[{"name":"y","shape":[8,128],"dtype":"f32"}]}
/// "#;
/// let trace = OpTrace::read(jsonl.as_bytes())?;
/// assert_eq!(trace.len(), 2);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct OpTrace {
    ops: Vec<Op>,
    tensors: Vec<Tensor>,
    storages: Vec<Storage>,
    /// The storages that are freed, in that order.
    freed: Vec<u32>,
    devices: Names,
    inputs: Vec<u32>,
    shapes: Vec<u64>,
    op_names: Names,
    tensor_names: Names,
    allocated_bytes: u64,
}

impl OpTrace {
    /// Reads a JSON Lines file. An error names the file, the line and the cause.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        input::read_file(path.as_ref(), Self::read)
    }

    /// Reads JSON Lines from anywhere, such as standard input. It needs no buffering.
    ///
    /// ```
    /// let error = tensorheap::trace::OpTrace::read(&br#"{"op":"relu","inputs":["x"]}"#[..]).unwrap_err();
    /// assert_eq!(error.to_string(), r#"line 1: tensor "x" is not defined"#);
    /// ```
    pub fn read(mut reader: impl Read) -> Result<Self> {
        kind::read_text(&mut reader, jsonl::read)
    }

    /// Writes the trace as JSON Lines. It needs no buffering.
    ///
    /// ```
    /// let mut jsonl = Vec::new();
    /// tensorheap::trace::OpTrace::read(&br#"{ "OP": "sync" }"#[..])?.write(&mut jsonl)?;
    /// assert_eq!(jsonl, b"{\"op\":\"sync\"}\n");
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn write(&self, mut writer: impl Write) -> Result<()> {
        Ok(jsonl::write(self, &mut writer)?)
    }

    /// How many operators there are, counting `argument`, `del` and `clear`.
    pub fn len(&self) -> usize {
        self.ops.len()
    }

    /// Whether there are no operators.
    pub fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    fn op_name(&self, op: &Op) -> &str {
        self.op_names.get(op.name)
    }

    /// The tensors that an operator names as inputs. One may appear twice.
    fn inputs(&self, op: &Op) -> &[u32] {
        &self.inputs[op.inputs.start as usize..op.inputs.end as usize]
    }

    fn tensor_name(&self, tensor: u32) -> &str {
        self.tensor_names.get(tensor)
    }

    fn shape(&self, tensor: u32) -> &[u64] {
        let tensor = &self.tensors[tensor as usize];
        &self.shapes[tensor.shape_start as usize..][..tensor.rank.into()]
    }

    fn storage_of(&self, tensor: u32) -> &Storage {
        &self.storages[self.tensors[tensor as usize].storage as usize]
    }

    /// The size of a tensor's own elements, which for a view is not that of its storage.
    fn tensor_bytes(&self, tensor: u32) -> u64 {
        size(self.shape(tensor), self.tensors[tensor as usize].dtype).unwrap_or(u64::MAX)
    }
}

/// Growing a trace: `begin` an operator, then give its inputs, then its outputs. After an error the
/// trace is half changed, and its maker discards it.
impl OpTrace {
    fn find(&self, name: &str) -> Result<u32, Cause> {
        self.tensor_names.find(name).ok_or_else(|| format!("tensor {} is not defined", Quoted(name)))
    }

    fn begin(&mut self, line: u32, name: &str, cost_ns: Option<u64>) -> Result<(), Cause> {
        if name.is_empty() {
            return Err("the operator has no name".into());
        }
        let (inputs, outputs) = (self.inputs.len() as u32, self.tensors.len() as u32);
        let (kind, name) = Kind::of(name);
        let name = self.op_names.insert(name)?.0;
        input::push(
            &mut self.ops,
            Op { kind, line, cost_ns, name, inputs: inputs..inputs, outputs: outputs..outputs },
        )
    }

    fn input(&mut self, tensor: u32) -> Result<(), Cause> {
        let index = self.ops.len() - 1;
        let (op, entry) = (&mut self.ops[index], &mut self.tensors[tensor as usize]);
        let refuse = |why| Err(format!("tensor {} {why}", Quoted(self.tensor_names.get(tensor))));
        match (op.kind, entry.named, entry.caller) {
            (Kind::Argument, ..) => return refuse("is an input of `argument`, which takes none"),
            (Kind::Compute, false, _) => return refuse("is used after it was deleted"),
            (Kind::Del, false, _) => return refuse("is deleted twice"),
            (Kind::Clear, _, Caller::NeverHeld) => return refuse("is cleared but is not an argument"),
            (Kind::Clear, _, Caller::Cleared) => return refuse("is cleared twice"),
            (Kind::Compute, true, _) => {}
            (Kind::Del, true, _) => entry.named = false,
            (Kind::Clear, _, Caller::Holds) => entry.caller = Caller::Cleared,
        }
        if op.kind != Kind::Compute {
            let storage = &mut self.storages[entry.storage as usize];
            storage.references -= 1;
            if storage.references == 0 {
                storage.freed_by = index as u32;
                input::push(&mut self.freed, entry.storage)?;
            }
        }
        input::push(&mut self.inputs, tensor)?;
        op.inputs.end = checked_index(self.inputs.len(), "inputs")?;
        Ok(())
    }

    fn output(&mut self, output: &Output<'_>) -> Result<u32, Cause> {
        let index = self.ops.len() - 1;
        let refuse = |why: &str| Err(format!("tensor {} {why}", Quoted(output.name)));
        if output.name.is_empty() {
            return Err("a tensor's name is empty".into());
        }
        let caller = match self.ops[index].kind {
            Kind::Argument => Caller::Holds,
            Kind::Compute => Caller::NeverHeld,
            Kind::Del | Kind::Clear => return refuse("is an output of `del` or `clear`, which have none"),
        };
        if output.shape.len() > MAX_RANK {
            return refuse(&format!("has more than the limit of {MAX_RANK} dimensions"));
        }
        let Some(bytes) = size(output.shape, output.dtype) else {
            return refuse(&format!("has the shape {:?}, whose size overflows", output.shape));
        };
        let (tensor, new) = self.tensor_names.insert(output.name)?;
        if !new {
            let first = &self.ops[self.ops.partition_point(|op| op.outputs.end <= tensor)];
            return refuse(&format!("is defined twice; the first definition is on line {}", first.line));
        }

        let storage = match output.alias_of {
            Some(base) if self.storage_of(base).references == 0 => {
                return refuse(&format!(
                    "is an alias of {}, which was freed",
                    Quoted(self.tensor_name(base))
                ));
            }
            Some(base) => self.tensors[base as usize].storage,
            None if output.mutates => {
                return refuse("has `mutates` but no `alias_of` to say what it changed");
            }
            None => {
                self.allocated_bytes = input::add_block(self.allocated_bytes, bytes)?;
                let (device, made_by) = (self.device(output.device)?, index as u32);
                let (owner, freed_by, role) = (tensor, u32::MAX, output.role);
                input::push(
                    &mut self.storages,
                    Storage { bytes, device, role, owner, made_by, freed_by, references: 0 },
                )?;
                self.storages.len() as u32 - 1
            }
        };
        self.storages[storage as usize].references += if caller == Caller::Holds { 2 } else { 1 };

        let shape_start = checked_index(self.shapes.len(), "dimensions")?;
        self.shapes.try_reserve(output.shape.len()).map_err(input::no_memory)?;
        self.shapes.extend_from_slice(output.shape);
        let (rank, Output { dtype, mutates, .. }) = (output.shape.len() as u8, *output);
        let base = output.alias_of.unwrap_or(tensor);
        input::push(
            &mut self.tensors,
            Tensor { storage, base, mutates, dtype, shape_start, rank, named: true, caller },
        )?;
        self.ops[index].outputs.end = checked_index(self.tensors.len(), "tensors")?;
        Ok(tensor)
    }

    fn device(&mut self, spelling: Option<&str>) -> Result<u16, Cause> {
        let spelling = spelling.unwrap_or("cpu");
        if let Some(device) = self.devices.find(spelling) {
            return Ok(device as u16);
        }
        // A slip in a name would split one device's peak in two.
        let name = device_name(spelling);
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b":_-/".contains(&byte)) {
            return Err(format!("{} is not a device such as cpu or cuda:0", Quoted(spelling)));
        }
        let device = self.devices.insert(&name)?.0;
        if self.devices.len() > MAX_DEVICES {
            return Err(format!("the trace has more than the limit of {MAX_DEVICES} devices"));
        }
        Ok(device as u16)
    }
}

/// One name for each device: `CUDA` is `cuda:0`, and `cpu:0` is `cpu`.
fn device_name(spelling: &str) -> String {
    match spelling.trim().to_ascii_lowercase().as_str() {
        "" | "cpu:0" => "cpu".into(),
        "cuda" => "cuda:0".into(),
        name => name.into(),
    }
}

fn size(shape: &[u64], dtype: Dtype) -> Option<u64> {
    if shape.contains(&0) {
        return Some(0);
    }
    dtype.bytes(shape.iter().try_fold(1u64, |elements, &extent| elements.checked_mul(extent))?)
}

fn checked_index(index: usize, what: &str) -> Result<u32, Cause> {
    if index > MAX_ENTRIES {
        return Err(format!("the trace has more than the limit of {MAX_ENTRIES} {what}"));
    }
    Ok(index as u32)
}
